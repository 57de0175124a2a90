# scenetag on one machine. docs/deployment.md says how to use it.
# Ports are published on 127.0.0.1 only. Change the passwords in `.env` before you publish one more widely.
name: scenetag

x-store-keys: &store-keys
  AWS_ACCESS_KEY_ID: ${STORE_ACCESS_KEY:-scenetag}
  AWS_SECRET_ACCESS_KEY: ${STORE_SECRET_KEY:-scenetag-local}

x-scenetag: &scenetag
  build:
    context: .
    dockerfile: deploy/Dockerfile
  init: true
  environment: &settings
    <<: *store-keys
    AWS_ENDPOINT_URL: http://seaweedfs:8333
    SCENETAG_BROKER_URL: redis://redis:6379/0
    SCENETAG_DATABASE_URL: postgresql://scenetag@postgres:5432/scenetag
    # Outside the URL, it may hold any character.
    PGPASSWORD: ${POSTGRES_PASSWORD:-scenetag-local}

x-service: &service
  <<: *scenetag
  restart: unless-stopped
  volumes:
    - cache:/cache
  depends_on:
    migrate:
      condition: service_completed_successfully
    redis:
      condition: service_healthy
    seaweedfs:
      condition: service_healthy

x-worker: &worker
  <<: *service
  command: [scenetag, worker]
  stop_grace_period: 30s
  healthcheck:
    test: [CMD, scenetag, health]
    interval: 30s
    start_period: 60s

services:
  postgres:
    image: pgvector/pgvector:1.0.0-pg18-trixie
    restart: unless-stopped
    environment:
      POSTGRES_USER: scenetag
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-scenetag-local}
    # Parallel queries and index builds need more than Docker's 64 MB.
    shm_size: 2gb
    ports:
      - 127.0.0.1:${POSTGRES_PORT:-5432}:5432
    volumes:
      - postgres:/var/lib/postgresql
    healthcheck:
      # By TCP, since the server that sets up a new volume answers only on the socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=scenetag]
      interval: 2s
      retries: 60

  redis:
    image: redis:8.12.0
    restart: unless-stopped
    # All state is in Postgres, so persistence is off. It has no password, so it is not published.
    command: [redis-server, --save, "", --appendonly, "no"]
    healthcheck:
      test: [CMD, redis-cli, -p, "6379", ping]
      interval: 2s
      retries: 60

  seaweedfs:
    image: chrislusf/seaweedfs:4.55
    restart: unless-stopped
    # Only the S3 gateway asks for keys, so the other parts stay on the container's own loopback.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
      - -s3.port.lance=0
    environment: *store-keys
    ports:
      - 127.0.0.1:${STORE_PORT:-8333}:8333
    volumes:
      - seaweedfs:/data
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8333/healthz"]
      interval: 2s
      retries: 60

  migrate:
    <<: *scenetag
    command: [scenetag, migrate]
    depends_on:
      postgres:
        condition: service_healthy

  worker: *worker

  worker-gpu:
    <<: *worker
    profiles: [gpu]
    environment:
      <<: *settings
      SCENETAG_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

  scheduler:
    <<: *service
    command: [scenetag, backfill, --cron, "${BACKFILL_CRON:-0 * * * *}"]

volumes:
  cache:
  postgres:
  seaweedfs:
