# Two replicas with TLS and a token; `--profile monitoring` adds Prometheus and Grafana. See docs/deploy.md.
name: vlnse

x-confined: &confined
  restart: always # after a SIGHUP, `unless-stopped` would count the container as stopped by hand
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-server: &server
  <<: *confined
  build:
    context: ..
    target: cpu
  command:
    - --bundle=/models/${VLNSE_BUNDLE:-best.bundle}
    - --tls-cert=/run/secrets/tls.crt
    - --tls-key=/run/secrets/tls.key
    - --token-file=/run/secrets/token
    - --metrics-host=0.0.0.0 # for Prometheus; the port is not published
  secrets: [tls.crt, tls.key, token]
  volumes:
    # The folder above the bundle: an export replaces the bundle's own, which a mount would not follow.
    - type: bind
      source: ${VLNSE_MODELS:?Set it to the absolute path of the folder that holds the bundle}
      target: /models
      read_only: true
      bind:
        create_host_path: false
  read_only: true
  init: true # as process 1, a server that is still loading would ignore SIGTERM
  stop_grace_period: 30s # the server drains for up to 25
  mem_limit: ${VLNSE_MEMORY:-6g} # the server budgets its episodes within this

services:
  server-1:
    <<: *server
    ports: ["${VLNSE_LISTEN:-127.0.0.1}:50051:50051"]

  server-2:
    <<: *server
    ports: ["${VLNSE_LISTEN:-127.0.0.1}:50052:50051"]

  prometheus:
    <<: *confined
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    <<: *confined
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana-password
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    secrets: [grafana-password]
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/vlnse.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/vlnse.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/vlnse.json:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]

# make-secrets.sh writes these.
secrets:
  tls.crt: { file: secrets/tls.crt }
  tls.key: { file: secrets/tls.key }
  token: { file: secrets/token }
  grafana-password: { file: secrets/grafana-password }

volumes:
  prometheus:
  grafana:
