"""Monitoring and deployment files."""
