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

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Install PyTorch without CUDA
        if: runner.os == 'Linux'
        run: pip install --no-deps --constraint constraints.txt --index-url https://download.pytorch.org/whl/cpu torch
      - name: Install
        run: pip install --constraint constraints.txt --editable ".[dev]"
      - name: Compile the decoding kernels
        run: python -m glassformer.decode.fast.kernels
      - name: Test
        run: pytest --numprocesses auto --dist worksteal -m "not download"
      - name: Lint
        if: ${{ !cancelled() && runner.os == 'Linux' }}
        run: |
          ruff check .
          ruff format --check .
          mypy
          lint-imports
