# Two hosts, with PostgreSQL, an S3 server and a load balancer. docs/deploying.md has the commands.
name: hearth

services:
  hearth:
    build: { context: .., dockerfile: deploy/Dockerfile }
    image: hearth
    scale: 2
    # Sandboxes need namespaces, mounts, cgroups and, where there is one, /dev/kvm.
    privileged: true
    cgroup: private
    # To move or suspend its sessions.
    stop_grace_period: 10m
    restart: unless-stopped
    environment:
      # The containers share one machine and a private network. Across machines, leave `sslmode` out.
      HEARTH_DATABASE: postgres://hearth:${PASSWORD:?set it in deploy/.env}@postgres/hearth?sslmode=disable
      HEARTH_STORE__URL: s3://hearth
      HEARTH_STORE__ENDPOINT: http://minio:9000
      HEARTH_MASTER_KEY_FILE: /run/secrets/master-key
      HEARTH_TRUSTED_PROXIES: 172.30.80.0/24
      AWS_ACCESS_KEY_ID: hearth
      AWS_SECRET_ACCESS_KEY: ${PASSWORD}
    secrets: [master-key]
    depends_on:
      postgres: { condition: service_healthy }
      minio: { condition: service_healthy }

  balancer:
    image: haproxy:lts
    restart: unless-stopped
    ports: ["127.0.0.1:8080:8080"]
    volumes: ["./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment: { POSTGRES_USER: hearth, POSTGRES_PASSWORD: "${PASSWORD}" }
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck: { test: [CMD, pg_isready, -h, 127.0.0.1], interval: 2s, retries: 30 }

  # Silo is a maintained fork of MinIO, and reads the same volume.
  minio:
    image: ${MINIO_IMAGE:-pgsty/silo:RELEASE.2026-11-12T00-00-00Z}
    restart: unless-stopped
    # The program is `minio` in an image of MinIO itself.
    entrypoint: [sh, -c, "mkdir -p /data/hearth && exec $$(command -v silo || echo minio) server /data"]
    environment: { MINIO_ROOT_USER: hearth, MINIO_ROOT_PASSWORD: "${PASSWORD}" }
    volumes: ["minio:/data"]
    healthcheck: { test: [CMD, mc, ready, local], interval: 2s, retries: 30 }

networks:
  default: { ipam: { config: [subnet: 172.30.80.0/24] } }

secrets:
  master-key: { file: ./master-key }

volumes:
  postgres:
  minio:
