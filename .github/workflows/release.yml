name: Release

on:
  push:
    tags: ['v*']

permissions:
  contents: read

jobs:
  package:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    container: rust:1-bookworm
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check that the tag names the version in Cargo.toml
        run: grep -xF "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      # scripts/package dates the files by the last commit.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: rustup target add aarch64-unknown-linux-gnu
      - run: scripts/package x86_64 aarch64
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: target/dist
          if-no-files-found: error

  # This is a job of its own so that no build script runs with the right to write.
  attach:
    needs: package
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - name: Attach the packages to the tag's release
        run: |
          gh release view "$GITHUB_REF_NAME" >/dev/null 2>&1 ||
            gh release create "$GITHUB_REF_NAME" --verify-tag --notes 'Before you upgrade, read CHANGELOG.md.'
          gh release upload "$GITHUB_REF_NAME" dist/* --clobber
