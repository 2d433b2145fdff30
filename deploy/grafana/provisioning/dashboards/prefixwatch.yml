apiVersion: 1

providers:
  - name: prefixwatch
    type: file
    options:
      path: /etc/grafana/dashboards
