name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  # One job, so that all three checks share one build. .ci/run has the longer checks.
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      # Pinned, since each release of Clippy finds new things to object to.
      RUSTUP_TOOLCHAIN: "1.95.0"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: pyproject.toml
      - name: Install Rust
        run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      - uses: Swatinem/rust-cache@v2
      - run: make lint
      - run: make test
      - run: make docs
      - uses: actions/upload-artifact@v4
        with:
          name: site
          path: out/site
