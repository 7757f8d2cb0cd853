#!/bin/sh
# Makes report.png for the README, from report.json beside it. tests/python/data/record.sh
# records such a report on a real GPU.
# Needs devguard and Chromium on PATH.
set -eu
docs=$(realpath "$(dirname "$0")")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# The page shows the program's source, which it looks for where the program was recorded.
mkdir -p /tmp/app
sed '1,/^cat >train.py/d; /^PYTHON/,$d' "$docs/../tests/python/data/record.sh" >/tmp/app/train.py
devguard report "$docs/report.json" --html "$scratch/report.html" >/dev/null
chromium --headless --no-sandbox --user-data-dir="$scratch/profile" --hide-scrollbars \
  --window-size=1000,1620 --screenshot="$docs/report.png" "file://$scratch/report.html"
