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
      - run: pip install . pytest torch-devguard
      - run: pytest --devguard --devguard-baseline=devguard-baseline.json --devguard-sarif=devguard.sarif
      - uses: github/codeql-action/upload-sarif@v4
        if: always()
        with:
          sarif_file: devguard.sarif
