# Two CPU servers behind HAProxy on port 8080, with Prometheus on 9090 and Grafana on 3000.
#   docker compose -f deploy/compose.yaml up --build
name: shardline

x-server: &server
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  command: [serve, --device, none, --drain-timeout, "120", --public-metrics]
  environment:
    LLAMA_ARG_HF_REPO: ${LLAMA_ARG_HF_REPO:-HuggingFaceTB/SmolLM2-135M-Instruct}
    # Each server would otherwise take every core. A name with no value comes from the shell.
    LLAMA_ARG_THREADS: ${LLAMA_ARG_THREADS:-2}
    LLAMA_API_KEY:
    HF_TOKEN:
  volumes:
    - cache:/cache
  init: true
  shm_size: 1gb
  cap_drop: [ALL]
  stop_grace_period: 130s
  restart: unless-stopped
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - import urllib.request; urllib.request.urlopen("http://127.0.0.1:8080/health")
    interval: 5s
    start_period: 1h

services:
  server-1: *server
  server-2: *server

  balancer:
    image: haproxy:3.2
    ports:
      - 127.0.0.1:8080:8080
    volumes:
      - ./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../helm/shardline/alerts:/etc/prometheus/alerts:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.2.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/service.json
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/shardline.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/shardline.yaml:ro
      - ../helm/shardline/dashboards:/etc/grafana/dashboards:ro
    restart: unless-stopped

volumes:
  cache:
  prometheus:
