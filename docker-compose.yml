# docker compose up --build --scale worker=4
# docker compose exec server cat /srv/runs/.token
# GHOSTGRAFT_WORKER_CPUS and GHOSTGRAFT_WORKER_MEMORY set the size of each worker.

x-service: &service
  image: ghostgraft
  build:
    context: .
    args: [TORCH_BACKEND]
  pull_policy: build
  init: true
  restart: unless-stopped
  environment:
    RAY_AUTH_TOKEN_PATH: /srv/secrets/ray-token # the head makes it
    GHOSTGRAFT_CACHE: /srv/cache

x-health: &health
  interval: 10s
  start_period: 90s

x-worker: &worker
  <<: *service
  command: [ghostgraft, node, --join, "head:6379"]
  shm_size: &shm-size 3gb # holds Ray's object store, which `ghostgraft node` limits to 2 GB
  volumes:
    - secrets:/srv/secrets:ro
    - cache:/srv/cache # one copy of the images, and one timing lock, for all workers on this host
  depends_on: &after-the-head
    head:
      condition: service_healthy
  healthcheck:
    <<: *health
    test: [CMD, python, -c, "import psutil; assert 'raylet' in [p.info['name'] for p in psutil.process_iter(['name'])]"]

services:
  # It runs each search's driver, and no trials. None of Ray's ports is published.
  head:
    <<: *service
    command: [ghostgraft, node, --host, head, --cpus, "0"]
    shm_size: *shm-size
    volumes:
      - secrets:/srv/secrets
      - runs:/srv/runs
      - data:/srv/data:ro
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import socket; socket.create_connection(('head', 8265), 5)"]

  server:
    <<: *service
    command: [ghostgraft, serve, --runs, /srv/runs, --host, 0.0.0.0, --address, "http://head:8265", --allow, /srv/data]
    ports:
      - 127.0.0.1:8470:8470
    volumes:
      - secrets:/srv/secrets:ro
      - runs:/srv/runs
      - data:/srv/data:ro
    depends_on: *after-the-head
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:8470/healthz', trust_env=False).raise_for_status()"]

  # Ray offers what these limits allow. Without them, each replica would offer the whole host.
  worker:
    <<: *worker
    cpus: ${GHOSTGRAFT_WORKER_CPUS:-2}
    mem_limit: ${GHOSTGRAFT_WORKER_MEMORY:-8gb}

  # docker compose --profile gpu up --scale worker=0
  gpu-worker:
    <<: *worker
    profiles: [gpu]
    container_name: ghostgraft-gpu-worker # it offers the whole host, so this name stops Compose from scaling it
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  runs:
  secrets:
  data:
  cache:
