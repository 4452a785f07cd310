name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        target: [lint, test, test-slow, test-triton, test-jetpack, test-examples, test-frameworks]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.10
            3.11
      - if: matrix.target == 'test-examples' || matrix.target == 'test-frameworks'
        uses: mamba-org/setup-micromamba@v2
      - run: make ${{ matrix.target }}
