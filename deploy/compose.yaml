name: toolgate
services:
  toolgate:
    build: ..
    init: true
    restart: unless-stopped
    # Longer than the drain of 60 s and the last flush together.
    stop_grace_period: 120s
    ports: ["127.0.0.1:8080:8080"]
    environment:
      DATABASE_URL: postgres://postgres:${POSTGRES_PASSWORD:?set it to the output of openssl rand -hex 16}@postgres/postgres
      TOOLGATE_PUBLIC_URL: ${TOOLGATE_PUBLIC_URL:-http://127.0.0.1:8080}
    # It holds the spool, the secret key and the admin token.
    volumes: ["toolgate:/data"]
    depends_on:
      postgres: {condition: service_healthy}
  postgres:
    image: pgvector/pgvector:pg18
    restart: unless-stopped
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=postgres]
      interval: 2s
      retries: 30
volumes:
  toolgate:
  postgres:
