# Fails a pull request on new device faults, on a runner with no GPU, and marks their lines.
name: devguard
on: pull_request
permissions:
  actions: read  # The upload needs it in a private repository.
  contents: read
  security-events: write
jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      # devguard is on no package index. Keep a wheel from its `make wheel` in vendor/.
      - run: pip install . pytest vendor/torch_devguard-*-cp312-*.whl
      - run: pytest --devguard --devguard-baseline=devguard-baseline.json --devguard-sarif=devguard.sarif
      - uses: github/codeql-action/upload-sarif@v4
        if: always()
        with:
          sarif_file: devguard.sarif
