name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    # scripts/test-fresh needs Debian, and root with the right to mount. The tests need an init that
    # reaps orphans.
    container:
      image: rust:1-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v4
        with:
          # The version tests build the last release from the history.
          fetch-depth: 0
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: rustup component add clippy rustfmt
      - run: .ci/run
