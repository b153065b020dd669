# A server and a pooler for trying pglock by hand, on loopback only:
#
#   docker compose up --wait
#   pglock -d postgres://postgres:pglock@127.0.0.1:54320/app 12345 -- sleep 10   # direct
#   pglock -d postgres://postgres:pglock@127.0.0.1:64320/app --list              # pooled
services:
  postgres:
    image: postgres:18
    environment:
      POSTGRES_DB: app
      POSTGRES_PASSWORD: pglock
    ports:
      - "127.0.0.1:54320:5432"
    healthcheck:
      # Over TCP, which the image's first-start server does not listen on.
      test: ["CMD", "pg_isready", "-h", "127.0.0.1", "-U", "postgres", "-d", "app"]
      interval: 1s
      timeout: 3s
      retries: 60

  pgbouncer:
    image: edoburu/pgbouncer
    environment:
      DB_HOST: postgres
      DB_USER: postgres
      DB_PASSWORD: pglock
      AUTH_TYPE: scram-sha-256
      POOL_MODE: transaction
      LISTEN_PORT: "6432"
    ports:
      - "127.0.0.1:64320:6432"
    depends_on:
      postgres:
        condition: service_healthy
    healthcheck:
      test: ["CMD", "pg_isready", "-h", "127.0.0.1", "-p", "6432"]
      interval: 1s
      timeout: 3s
      retries: 60
