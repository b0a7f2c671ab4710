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
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11"]
        target: [lint, test, test-slow, test-install]
        include:
          - { python: "3.13", target: test }
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # test-install clones this checkout
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make ${{ matrix.target }}
