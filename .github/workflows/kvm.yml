# The tests and the benchmark on real KVM, which GitHub's hosted runners have, with the official Firecracker.
name: KVM

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  run:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: Tests, command: test }
          - { name: More tests, command: test images cluster repository examples }
          - { name: Upgrade, command: test upgrade }
          - { name: Benchmark, command: bench }
    steps:
      - uses: actions/checkout@v4
        # The upgrade suite builds the last release from the history.
        with: { fetch-depth: 0 }
      # Set-up takes Node 22, SeaweedFS and etcd from conda-forge with it.
      - uses: mamba-org/setup-micromamba@v2
      - name: Install the ublk driver
        run: |
          sudo apt-get update
          sudo apt-get install --yes "linux-modules-extra-$(uname -r)"
      - name: Set up, which fetches Firecracker where KVM works
        run: cargo xtask setup --all
      - name: Prove the host, and that it is Firecracker that runs
        run: sudo target/release/aenv-server doctor --run --engine firecracker --assets ~/.cache/aenv/assets
      - run: cargo xtask ${{ matrix.command }}
