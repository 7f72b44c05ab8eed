# On a tag such as v0.2.0: builds the release, installs and boots it on stock servers, and publishes it.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 300
    container:
      # Debian 12: programs that are linked there run on every supported system.
      image: rust:1.95-bookworm
      # mmdebstrap mounts file systems.
      options: --privileged
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check that the tag, the programs, the SDK and the changelog name one version
        run: |
          version=${GITHUB_REF_NAME#v}
          grep -qxF "version = \"$version\"" Cargo.toml
          grep -qxF "version = \"$version\"" python/pyproject.toml
          awk -v version="$version" '/^## / { inside = $2 == version; next } inside' CHANGELOG.md >notes.md
          test -s notes.md
      - name: Build the release, and boot its bundle on each server system
        run: make test-server
      - name: Check that the bundle's images are Ubuntu's, and not the fall-back
        run: |
          dpkg-deb --contents target/dist/sandtree-bundle_*.deb >contents
          grep -q image-base-noble- contents
          grep -q image-python-noble- contents
      - uses: actions/upload-artifact@v4
        with:
          name: release
          path: |
            notes.md
            target/dist/
          if-no-files-found: error

  publish:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: release
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          (cd target/dist && sha256sum --check SHA256SUMS)
          gh release create "$GITHUB_REF_NAME" target/dist/* --repo "$GITHUB_REPOSITORY" --verify-tag --notes-file notes.md
