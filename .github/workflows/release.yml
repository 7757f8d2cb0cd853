# Builds the wheels and the sdist, and keeps them as artifacts of the run. It publishes nothing.
name: release
on:
  workflow_dispatch:
  push:
    tags: ["v*"]
permissions:
  contents: read
jobs:
  build:
    runs-on: ubuntu-latest
    strategy:
      matrix:
        python: ["3.11", "3.12", "3.13", "3.14"]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2
      - run: make wheel
      - name: Test the wheel with a torch that exists for all of these Pythons
        run: release/test_release 2.11.0
      - uses: actions/upload-artifact@v4
        with:
          name: dist-python-${{ matrix.python }}
          path: dist/
          if-no-files-found: error
