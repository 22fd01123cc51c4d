global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts/*.yaml

scrape_configs:
  # The alerts select this job name. Scrape each server, never the load balancer.
  - job_name: shardline
    static_configs:
      - targets: ["server-1:8080", "server-2:8080"]
