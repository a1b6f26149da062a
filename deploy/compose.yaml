# Two CPU workers behind a cache-aware router, with a remote KV tier and monitoring. See docs/fleet.md.
name: reprise

x-worker: &worker
  build:
    context: ..
    dockerfile: Dockerfile.cuda
    args:
      BASE_IMAGE: debian:bookworm-slim
  platform: linux/amd64
  environment:
    REPRISE_MODEL: ${REPRISE_MODEL:-}
    REPRISE_DEVICE: cpu
    REPRISE_KV_MEMORY: ${REPRISE_KV_MEMORY:-1GiB}
    # Workers that share a machine must partition its cores.
    REPRISE_THREADS: ${REPRISE_THREADS:-2}
    REPRISE_API_KEYS: ${REPRISE_API_KEYS:?set it to tenant:key pairs}
    REPRISE_ADMIN_KEY: ${REPRISE_ADMIN_KEY:?set it to the operator's key}
    REPRISE_REMOTE_CACHE: redis://:${VALKEY_PASSWORD:?set it to letters and digits}@valkey:6379
    REPRISE_OPEN_ROUTER_ROUTES: "1"
    HF_TOKEN: ${HF_TOKEN:-}
  volumes:
    - models:/models
  networks: [default, tier]
  depends_on: [valkey]
  # Shutdown takes up to 25 seconds to drain requests and 20 to flush the tiers.
  stop_grace_period: 50s
  restart: unless-stopped

services:
  worker-1: *worker
  worker-2: *worker

  router:
    build:
      context: .
      dockerfile: router.Dockerfile
    command:
      - --host=0.0.0.0
      - --port=8000
      - --policy=cache_aware
      - --sticky-sessions
      - --load-monitor-interval=1
      # Without this, any client could register a worker, and receive the others' keys and prompts.
      - --control-plane-api-keys=operator:operator:admin:${REPRISE_ADMIN_KEY}
      - --worker-urls
      - http://worker-1:8000
      - http://worker-2:8000
    ports:
      - 127.0.0.1:8000:8000
    depends_on:
      worker-1: { condition: service_healthy }
      worker-2: { condition: service_healthy }
    restart: unless-stopped

  valkey:
    image: valkey/valkey:9-alpine
    command:
      - valkey-server
      - --requirepass
      - ${VALKEY_PASSWORD}
      - --maxmemory
      - ${VALKEY_MEMORY:-2gb}
      - --maxmemory-policy
      - allkeys-lru
      - --save
      - ""
    networks: [tier]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - metrics:/prometheus
    secrets: [admin_key]
    ports:
      - 127.0.0.1:9090:9090
    restart: unless-stopped

networks:
  tier:
    internal: true

volumes:
  models:
  metrics:

secrets:
  admin_key:
    environment: REPRISE_ADMIN_KEY
