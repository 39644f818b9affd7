name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  suite:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, targets: lint test docs }
          - { os: ubuntu-24.04-arm, targets: test }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: make ${{ matrix.targets }}

  # Each system's own compiler builds the extension. That of Windows cannot, so wheels.yml has the tests there.
  source:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15]
        python: ["3.11", "3.14"]
        include:
          - { os: ubuntu-24.04, python: "3.14t" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    env:
      MEMMAPDICT_NATIVE: "1"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install -c requirements/dev.lock -r requirements/smoke.txt
      - run: python -m pip install --no-deps .
      - run: python tests/platforms/pythons/smoke.py
      # Other parts of the suite read /proc, or count on Linux's limits and page cache.
      - if: runner.os == 'macOS' && matrix.python == '3.11'
        run: |
          python -m pip install -c requirements/dev.lock -r requirements/test.txt
          python -m pytest -q tests/schema tests/compression tests/summary tests/container/test_against_numpy.py \
            tests/kernels/test_kernels.py tests/replay/test_models.py tests/project/test_frozen_stores.py
          python examples/demo.py
