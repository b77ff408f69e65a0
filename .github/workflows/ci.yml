name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 35
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: make test
      - run: make reproduce
      # ImageNet cannot be downloaded without an account, so only CIFAR-10's records replay here.
      - run: make verify ARGS="cifar10-continual cifar10-continual-fp32"
