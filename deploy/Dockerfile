# From the root of the repository: docker build -f deploy/Dockerfile -t hearth .
FROM rust:1.95-trixie AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked

FROM debian:trixie-slim
# mmdebstrap builds the base template at the first start, and e2fsprogs makes a microVM's disk.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl e2fsprogs erofs-utils mmdebstrap zstd \
    && rm -rf /var/lib/apt/lists/*
# Empty for gVisor's current release. With Debian's runsc, the server warns, and tries for the release at each start.
ARG GVISOR_RELEASE_URL=
COPY deploy/install-runsc deploy/install-firecracker /usr/local/sbin/
RUN install-runsc /usr/local/bin "$GVISOR_RELEASE_URL" || { \
      echo "WARNING: gVisor's release could not be fetched, so this image has Debian's runsc, which lacks security fixes." \
      && apt-get update && apt-get install -y --no-install-recommends runsc && rm -rf /var/lib/apt/lists/*; }
# `runtime = "auto"` tries only a Firecracker that is installed.
RUN install-firecracker /usr/local/bin || echo "WARNING: this image has no Firecracker, so its sandboxes will use gVisor."
COPY --from=build /source/target/release/hearth /usr/local/bin/
ENV HEARTH_LISTEN=0.0.0.0:8080 HEARTH_ADMIN_LISTEN=0.0.0.0:8081 HEARTH_CACHE_DIR=/var/lib/hearth/downloads
VOLUME /var/lib/hearth
EXPOSE 8080 8081 8082
HEALTHCHECK --start-period=5m CMD ["curl", "-fs", "http://127.0.0.1:8081/readyz"]
# With no init before it: on cgroup v2, the server can enforce limits only if it is alone in its cgroup.
ENTRYPOINT ["hearth"]
CMD ["serve"]
