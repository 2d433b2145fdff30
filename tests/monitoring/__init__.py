"""Metrics, releases, alerts, the dashboard and the deployment files."""
