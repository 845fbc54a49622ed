name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm # .ci/run installs Debian's packages
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      # The checkout belongs to the runner's user, and a test clones it as the container's.
      - run: git config --global safe.directory '*'
      - run: .ci/run
      - run: make test-exhaustive

  macos:
    runs-on: macos-15 # Apple silicon
    timeout-minutes: 45
    env:
      CXX: /usr/bin/clang++
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make setup
      - run: .venv/bin/pytest tests/backends tests/conformance tests/engine tests/models tests/native
      # A hosted runner's GPU is a virtual one with only part of Metal, so a failure here may not be ours.
      - id: metal
        run: .venv/bin/pytest -m metal
        continue-on-error: true
        timeout-minutes: 15
      - if: steps.metal.outcome == 'failure'
        run: echo "::warning::The Metal tests failed on the runner's virtual GPU. Run 'pytest -m metal' on a real Mac."

  versions:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { versions: lowest, python: "3.11" }
          - { versions: newest, python: "3.14" }
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: sudo apt-get update -qq && sudo apt-get install -y -qq --no-install-recommends espeak-ng
      - run: micromamba create -y -p "$PWD/build/tools" -c conda-forge rclone
      - run: PATH=$PWD/build/tools/bin:$PATH make test-${{ matrix.versions }}
