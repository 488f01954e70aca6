# PASSWORD=… CATHERD_ADMIN_KEY=… TEAM=examples/support docker compose -f deploy/compose.yaml up
# The password goes into URLs, so keep it to letters and digits.
name: catherd

x-catherd: &catherd
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    args:
      TEAM: ${TEAM:-examples/support}
      EXTRAS: ${EXTRAS:-cluster,server,otel,local}
  env_file: [{path: "../${TEAM:-examples/support}/.env", required: false}]
  environment:
    CATHERD_STORE: postgresql://catherd:${PASSWORD:?}@postgres/catherd
    CATHERD_BROKER: amqp://catherd:${PASSWORD:?}@rabbitmq/
    CATHERD_REDIS: redis://:${PASSWORD:?}@redis
    CATHERD_ADMIN_KEY: ${CATHERD_ADMIN_KEY:?}
    CATHERD_LOG: json
  volumes: ["uploads:/uploads", "home:/home/catherd"]
  depends_on:
    postgres: {condition: service_healthy}
    rabbitmq: {condition: service_started}
    redis: {condition: service_started}
  stop_grace_period: 60s
  restart: unless-stopped

services:
  server:
    <<: *catherd
    command: [serve, --host, 0.0.0.0, --no-worker, --uploads, /uploads]
    ports: ["127.0.0.1:8000:8000"]
  worker:
    <<: *catherd
    deploy: {replicas: 2}
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: catherd
      POSTGRES_PASSWORD: ${PASSWORD:?}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck: {test: [CMD, pg_isready, -h, 127.0.0.1, -U, catherd], interval: 2s, retries: 30}
  rabbitmq:
    image: rabbitmq:4
    environment:
      RABBITMQ_DEFAULT_USER: catherd
      RABBITMQ_DEFAULT_PASS: ${PASSWORD:?}
  redis:
    image: redis:7
    command: [redis-server, --save, "", --requirepass, "${PASSWORD:?}", --maxmemory, 256mb, --maxmemory-policy, allkeys-lru]

volumes:
  home:
  postgres:
  uploads:
