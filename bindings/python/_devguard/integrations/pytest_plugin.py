"""pytest loads this in every run, so it only declares options, and arms nothing until asked to."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from _devguard.integrations.pytest_items import wants_report

if TYPE_CHECKING:
    from _devguard.integrations.pytest_guard import Guard
    from _devguard.reports.results import Report

_NAME = "devguard-guard"
_SETTINGS = {
    "simulate": (
        "N",
        "number of simulated GPUs. Default: auto, which is one if there is no real one",
    ),
    "baseline": ("FILE", "known findings, which do not fail"),
    "sarif": ("FILE", "write the findings as SARIF"),
    "report": ("FILE", "write the findings as a JSON report"),
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("devguard")
    text = "fail each test that has a device fault"
    group.addoption("--devguard", action="store_true", help=text)
    parser.addini("devguard", text, type="bool", default=False)
    for name, (metavar, text) in _SETTINGS.items():
        group.addoption(f"--devguard-{name}", metavar=metavar, help=text)
        parser.addini(f"devguard_{name}", text)
    group.addoption(
        "--devguard-update-baseline",
        action="store_true",
        help="write this run's findings to the baseline",
    )


def _guard(config: pytest.Config) -> Guard:
    from _devguard.integrations.pytest_guard import Guard

    guard: Guard | None = config.pluginmanager.get_plugin(_NAME)
    if guard is None:
        guard = Guard(config)
        config.pluginmanager.register(guard, _NAME)
    return guard


def _accept_number_of_gpus(config: pytest.Config, parser: pytest.Parser) -> None:
    """[tool.pytest] has TOML's own types, and before pytest 9.2 an option can only have one."""
    try:
        config.getini("devguard_simulate")
    except (TypeError, pytest.UsageError):
        parser.addini("devguard_simulate", _SETTINGS["simulate"][1], type="int")


# Before any conftest.py, which may ask whether there is a GPU.
@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, parser: pytest.Parser) -> None:
    _accept_number_of_gpus(early_config, parser)
    flags = vars(early_config.known_args_namespace)
    given = any(value for name, value in flags.items() if name.startswith("devguard"))
    if given or early_config.getini("devguard"):
        _guard(early_config).guard_every_test()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "devguard(mode='strict', allow=(), syncs=None, bytes=None, copies=None, memory=None): "
        "guard this test",
    )
    config.pluginmanager.register(_Summary(config), "devguard-summary")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    if any(item.get_closest_marker("devguard") or wants_report(item) for item in session.items):
        _guard(session.config)


@pytest.fixture
def devguard_report(request: pytest.FixtureRequest) -> Iterator[Report]:
    """The findings and transfers of this test, so far."""
    from _devguard.reports.results import record

    _guard(request.config)
    with record() as report:
        yield report


class _Summary:
    """Runs in the main process, which under xdist only sees the workers' test reports."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._reports: list[str] = []
        self._seconds = 0.0

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports += getattr(report, "devguard", [])
        self._seconds += report.duration

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        guard = self._config.pluginmanager.get_plugin(_NAME)
        if guard is not None:
            guard.finish(session, self._reports, self._seconds)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not self._reports:
            return
        from _devguard.integrations.pytest_guard import summary

        if text := summary(self._reports, self._seconds, _shown_by(terminalreporter)):
            terminalreporter.section("devguard")
            terminalreporter.write_line(text)


def _shown_by(terminal: pytest.TerminalReporter) -> str:
    """The failures and warnings that pytest prints itself."""
    texts = []
    if terminal.config.option.tbstyle not in ("no", "line"):
        failures = [*terminal.stats.get("failed", []), *terminal.stats.get("error", [])]
        texts += [str(report.longrepr) for report in failures]
    if terminal.hasopt("w"):
        texts += [warning.message for warning in terminal.stats.get("warnings", [])]
    return "\n".join(texts)
