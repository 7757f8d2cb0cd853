#!/usr/bin/env bash
# Usage: with_progress.sh COMMAND...
# Shows only the progress of a long build or download, and all of its output if it fails.
set -uo pipefail
log=$(mktemp)
trap 'rm -f "$log"' EXIT
"$@" 2>&1 | tee "$log" | sed -unE \
  -e 's|^ *\[([0-9]+0)/([0-9]+)\] .*|  Built \1 of \2 files|p' \
  -e 's|^ *\[([0-9]+)/([0-9]+)\] Building CXX object CMakeFiles/_native.*|  Built \1 of \2 files|p' \
  -e 's|^ *Downloading ([^ -]+)-[^ ]*whl (\([0-9]{3}\.[0-9] MB\))|  Downloading \1 \2|p' \
  -e 's|^Installing collected packages: .*torch.*|  Unpacking torch|p' || {
  cat "$log"
  exit 1
}
