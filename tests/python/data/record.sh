#!/bin/sh
# Records report.json and trace.json on a real GPU, for the tests that have none.
set -eu
data=$(realpath "${1:-$(dirname "$0")}")
mkdir -p /tmp/app && cd /tmp/app
cat >train.py <<'PYTHON'
import time, torch
x, batch = torch.randn(2048, 2048, device="cuda"), torch.randn(2048, 2048)
total = 0
for step in range(33):
    y = x @ batch.cuda()
    total += y.sum().item()
    time.sleep(0.002)
print(y.numpy().shape)
PYTHON
python -m _devguard run --timeline trace.json --report report.json train.py
python -c "
import json
report = json.load(open('report.json'))
report['processes'][0]['host'] = 'node'
for finding in report['findings']: finding['witnesses'][0]['process'] = 'node:%d' % report['processes'][0]['pid']
json.dump(report, open('$data/report.json', 'w'))
trace = json.load(open('trace.json'))
trace[0]['args']['name'] = 'node'
json.dump(trace, open('$data/trace.json', 'w'))"
