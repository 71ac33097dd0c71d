# A tag such as v0.1.0 publishes the server's archive, `aenv` for four systems, and the image.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  server:
    runs-on: ubuntu-24.04
    # The oldest system that is supported, for its libc. Making the base root takes mounts.
    container:
      image: rust:1.95.0-bookworm
      options: --privileged
    steps:
      - uses: actions/checkout@v4
      - run: cargo xtask dist
      - name: Check that the tag is the version
        run: test -f "target/dist/aenv-server-${GITHUB_REF_NAME#v}-x86_64-linux.tar.gz"
      - uses: actions/upload-artifact@v4
        with: { name: server, path: target/dist }

  client:
    strategy:
      matrix:
        include:
          - { name: x86_64-linux, target: x86_64-unknown-linux-musl, os: ubuntu-24.04 }
          - { name: aarch64-linux, target: aarch64-unknown-linux-musl, os: ubuntu-24.04-arm }
          - { name: x86_64-macos, target: x86_64-apple-darwin, os: macos-15 }
          - { name: aarch64-macos, target: aarch64-apple-darwin, os: macos-15 }
    runs-on: ${{ matrix.os }}
    env:
      NAME: ${{ matrix.name }}
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v4
      - if: runner.os == 'Linux'
        run: |
          sudo apt-get update
          sudo apt-get install --yes musl-tools
          echo "CC_${TARGET//-/_}=musl-gcc" >>"$GITHUB_ENV"
      - run: |
          rustup toolchain install
          rustup target add "$TARGET"
          cargo build --locked --release --package aenv --target "$TARGET"
          cp LICENSE "target/$TARGET/release"
          tar -czf "aenv-${GITHUB_REF_NAME#v}-$NAME.tar.gz" -C "target/$TARGET/release" aenv LICENSE
      - uses: actions/upload-artifact@v4
        with: { name: "${{ matrix.name }}", path: "aenv-*.tar.gz" }

  publish:
    needs: [server, client]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with: { path: dist, merge-multiple: true }
      - name: Publish the image
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}
          docker build --tag "$image" --file bins/aenv-server/deploy/container/Containerfile dist
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          docker push "$image"
      - name: Publish the archives
        working-directory: dist
        run: |
          sha256sum -- *.tar.gz install.sh >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --generate-notes -- *
