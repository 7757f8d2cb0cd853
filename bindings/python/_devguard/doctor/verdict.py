"""Runs every check, and shows the result as text or JSON."""

import dataclasses
import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from _devguard.doctor import hooks, machine, probe, toolkits
from _devguard.doctor.checks import Check, dotted, listed
from _devguard.doctor.diagnosis import Diagnosis
from _devguard.doctor.loader import Copy
from _devguard.doctor.packages import Environment

# Escape sequences in a file name must not reach the terminal.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_URGENT = ("fault", "warning")
_SIMULATOR = "The simulator finds device bugs without one:  devguard run --simulate 1 train.py"


@dataclass(frozen=True)
class Verdict:
    checks: list[Check]
    picks: dict[Copy, list[str]]
    has_gpu: bool

    def count(self, status: str) -> int:
        return sum(check.status == status for check in self.checks)

    def to_json(self) -> str:
        libraries = [
            {
                "name": copy.path.name,
                "path": str(copy.path),
                "version": dotted(copy.version) or None,
                "through": copy.route,
                "for": users,
            }
            for copy, users in self.picks.items()
        ]
        checks = [dataclasses.asdict(check) for check in self.checks]
        healthy = not self.count("fault")
        document = {"schema": 1, "healthy": healthy, "checks": checks, "libraries": libraries}
        return json.dumps(document, indent=2)

    def __str__(self) -> str:
        counts = [(self.count(status), status) for status in _URGENT]
        words = [f"{count or 'no'} {status}{'s' * (count != 1)}" for count, status in counts]
        lines = [f"Verdict: {listed(words)}."]
        if not self.has_gpu:
            lines[0] += " No GPU can be used on this machine."
            lines.append(_SIMULATOR)
        lines.append("")
        width = max(len(check.subject) for check in self.checks)
        urgent = [check for status in _URGENT for check in self.checks if check.status == status]
        for check in urgent + [check for check in self.checks if check.status not in _URGENT]:
            text = check.message.splitlines() + [f"Fix:  {check.hint}"] * bool(check.hint)
            head = f"{check.status:8} {check.subject:{width}}  "
            lines.append(head + f"\n{' ' * len(head)}".join(text))
        if self.picks:
            lines += ["", "The loader picks:"]
            for copy, users in self.picks.items():
                lines.append(f"  {copy} for {listed(users)}, through {copy.route}")
        return _CONTROLS.sub("\ufffd", "\n".join(lines))


def examine(environment: Environment, own: bool, with_probe: bool) -> Verdict:
    """`own` says that the environment is this interpreter's, which devguard has to guard."""
    with ThreadPoolExecutor() as pool:
        # In a thread, since it waits for a child process while NVML waits for the driver.
        own_checks = pool.submit(lambda: list(hooks.check(environment)) if own else [])
        diagnosis = Diagnosis(environment, machine.read())
        names = diagnosis.installed()
        frameworks = [check for name in names for check in diagnosis.framework(name)]
    torch = diagnosis.needs.get("torch")
    checks = [
        *machine.check(diagnosis.machine),
        *diagnosis.driver_library(),
        *toolkits.check(torch.cuda if torch else ()),
        *diagnosis.cudnn_and_cupti(),
        *(frameworks or [Check("frameworks", "note", "None is installed.")]),
        *diagnosis.wheels(),
        *own_checks.result(),
        *(probe.check(names, environment, diagnosis.machine, own) if with_probe else []),
    ]
    return Verdict(checks, diagnosis.picks(), bool(diagnosis.machine.gpus))
