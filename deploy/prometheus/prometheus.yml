global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: vlnse # the alerts and the dashboard look for this name
    static_configs:
      - targets: ["server-1:9464", "server-2:9464"]
