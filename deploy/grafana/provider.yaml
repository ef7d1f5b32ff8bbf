apiVersion: 1
providers:
  - name: vlnse
    type: file
    options:
      path: /etc/grafana/dashboards
