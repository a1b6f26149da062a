# For ../compose.yaml.
global:
  scrape_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: reprise
    authorization:
      credentials_file: /run/secrets/admin_key
    static_configs:
      - targets: [worker-1:8000, worker-2:8000]
  - job_name: router
    static_configs:
      - targets: [router:29000]
