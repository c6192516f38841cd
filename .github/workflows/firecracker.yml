# The tests that need real Firecracker, on a runner with KVM. `.ci/run` has all the others.
name: firecracker

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  kvm:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container:
      image: rust:1.95-bookworm
      # For KVM, the jailer's mounts and devices, and cgroups.
      options: --privileged --init --volume /mnt:/scratch
    env:
      # Diff snapshots and the jailer need a real filesystem, and the container's root is an overlay.
      TMPDIR: /scratch
      HEARTH_CACHE_DIR: /scratch/hearth-cache
    steps:
      - uses: actions/checkout@v4
      - name: Install what the base template needs
        run: apt-get update -q && apt-get install -qy --no-install-recommends mmdebstrap e2fsprogs
      - name: Fetch the pinned Firecracker and the kernel
        run: cargo run --locked -- setup --minimal --runtime firecracker
      - name: Check that a guest boots, under seccomp
        run: |
          cargo run --locked -- doctor | tee doctor.txt
          grep -q 'firecracker: a microVM booted' doctor.txt
          grep -q 'in its jailer, with its seccomp filter' doctor.txt
      - name: Run the tier
        run: tests/firecracker "$HEARTH_CACHE_DIR"/firecracker-v*/firecracker
