"""Runs tests under the guard. Options are set for the process, so they cover a test's threads."""

import contextlib
import os
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from _devguard import _native, import_watch, paths, torch_internals
from _devguard.adapters import uncaught
from _devguard.api import scopes
from _devguard.config import trust
from _devguard.errors import DeviceError, OptionError, print_line
from _devguard.integrations.pytest_items import wants_report
from _devguard.reports import files as output
from _devguard.startup import arming

_LIMITS = ("syncs", "bytes", "copies", "memory")
_UNSUPPORTED = "devguard's simulated GPU"
_OWN_HOOKS = os.path.join(paths.PACKAGE, "integrations", "")


def _merged(reports: list[str], seconds: float) -> _native.Report:
    found = _native.merge_reports(list(map(_native.read_report, reports))).only_findings()
    # Whether advice is notable depends on how long the tests took.
    return _native.with_run_seconds(found, seconds)


def summary(reports: list[str], seconds: float, shown: str) -> str:
    """What the terminal would print at exit, and the faults that pytest has not `shown`."""
    found = _merged(reports, seconds)
    if not _native.is_worth_printing(found):
        return ""
    return _native.summarize(found, shown.encode(errors="replace"))


def _point_at_test(item: pytest.Item, call: pytest.CallInfo[None], report: Any) -> None:
    """Replaces devguard's own line, as the place of a skip or failure that the guard has raised."""
    skip = report.longrepr if isinstance(report.longrepr, tuple) else None
    crash = getattr(report.longrepr, "reprcrash", None)
    place = skip[0] if skip else crash.path if crash else ""
    if call.excinfo is None or not str(place).startswith(_OWN_HOOKS):
        return
    file, index, _ = item.reportinfo()
    line = (index or 0) + 1
    if skip:
        report.longrepr = (str(file), line, skip[2])
        return
    if call.excinfo.errisinstance(DeviceError):
        # A budget fails once the test has returned, so no frame of the traceback is the user's.
        report.longrepr = call.excinfo.getrepr(style="value")
    report.longrepr.reprcrash.path, report.longrepr.reprcrash.lineno = str(file), line


def _marks(item: pytest.Item) -> dict[str, Any] | None:
    """The markers' keywords, the nearest winning. None if the test does not ask for the guard."""
    markers = list(item.iter_markers("devguard"))
    if not markers:
        return {"mode": "migrate"} if wants_report(item) else None
    keywords = {k: v for marker in reversed(markers) for k, v in marker.kwargs.items()}
    unknown = keywords.keys() - {"mode", "allow", *_LIMITS}
    if unknown or any(marker.args for marker in markers):
        pytest.fail(
            "The devguard marker takes only the keywords mode, allow, syncs, bytes, copies "
            "and memory.",
            pytrace=False,
        )
    return {"mode": "strict"} | keywords


def _unsupported(error: BaseException | None) -> str:
    while error is not None:
        if isinstance(error, NotImplementedError) and _UNSUPPORTED in str(error):
            return str(error).splitlines()[0]
        # Of the error in sending a result, a pool keeps only the text.
        if type(error).__name__ == "MaybeEncodingError" and _UNSUPPORTED in str(error):
            return str(getattr(error, "exc", error))
        error = getattr(error, "inner_exception", None) or error.__cause__
    return ""


class Guard:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._every_test = False
        self._guarding = False
        self._outside_tests: list[str] = []
        self._at_import: list[str] = []
        self._bookmark = _native.Bookmark()
        self._restore = contextlib.ExitStack()

    def _setting(self, name: str) -> str:
        flag = getattr(self._config.known_args_namespace, f"devguard_{name}")
        if flag:
            return str(flag)
        ini, file = str(self._config.getini(f"devguard_{name}")), self._config.inipath
        if not ini or (file and not trust.accepts(file)):
            return ""
        return ini if name == "simulate" else str(self._config.rootpath / ini)

    def _path(self, name: str) -> Path | None:
        return self._config.invocation_params.dir / path if (path := self._setting(name)) else None

    @property
    def _updating(self) -> bool:
        return bool(self._config.known_args_namespace.devguard_update_baseline)

    def _outputs(self) -> dict[str, Path]:
        kinds = ["report", "sarif", *["baseline"] * self._updating]
        return {kind: path for kind in kinds if (path := self._path(kind))}

    def guard_every_test(self) -> None:
        self._every_test = True
        baseline = self._path("baseline")
        if self._updating and baseline is None:
            raise pytest.UsageError("--devguard-update-baseline needs --devguard-baseline FILE.")
        try:
            output.check(self._outputs())
            arming.start()
            simulate = self._setting("simulate") or arming.settings_in_force.get("simulate", "auto")
            known = {"baseline": baseline} if baseline and not self._updating else {}
            arming.configure(mode="strict", summary="never", simulate=simulate, **known)
        except OptionError as error:
            raise pytest.UsageError(str(error)) from None
        if self._updating:
            _native.accept_all_findings()

    def _simulate_on_first_use(self) -> None:
        """Starts the simulator late, or unmarked tests would take its GPU for a real one."""
        cuda: Any = sys.modules["torch"].cuda
        start = torch_internals.cuda_start()

        def lazy_init() -> None:
            if self._guarding:
                torch_internals.replace_cuda_start(start)
                if not cuda.is_initialized():
                    arming.configure(simulate=self._setting("simulate") or "auto")
            start()

        if "simulate" not in arming.settings_in_force and not cuda.is_initialized():
            torch_internals.replace_cuda_start(lazy_init)

    @contextlib.contextmanager
    def _options(self, marks: dict[str, Any]) -> Iterator[None]:
        if not arming.has_started():
            arming.start(mode="off", summary="never")
            import_watch.after("torch", self._simulate_on_first_use)
        before = {name: arming.settings_in_force.get(name) for name in ("mode", "suppress")}
        allow = marks.get("allow", ())
        listed = [before["suppress"] or "", *([allow] if isinstance(allow, str) else allow)]
        try:
            arming.configure(mode=marks["mode"], suppress=listed)
        except OptionError as error:
            pytest.fail(str(error), pytrace=False)
        self._guarding = True
        try:
            yield
        finally:
            self._guarding = False
            arming.configure(**before)

    def _judge(self, error: BaseException | None) -> None:
        """Raises the skip or the failure that replaces the outcome of a phase or a subtest."""
        swallowed = _native.take_strict_failures() if self._guarding else []
        unsupported = _unsupported(error)
        looks_harmless = error is None or unsupported or isinstance(error, pytest.skip.Exception)
        if swallowed and looks_harmless:
            pytest.fail(
                "\n".join(["A handler swallowed this device fault.", *swallowed]), pytrace=False
            )
        if unsupported:
            pytest.skip(unsupported)
        if isinstance(error, Exception) and arming.has_started():
            uncaught.annotate(error)
            if self._guarding:
                _native.take_strict_failures()  # This error is not one that was swallowed.

    def _fail_if_blind(self) -> None:
        is_strict = self._guarding and _native.current_mode() == "strict"
        if is_strict and (reason := _native.strict_blindness(self._bookmark)):
            pytest.fail(reason, pytrace=False)

    def pytest_collection_modifyitems(self) -> None:
        self._at_import = [_native.report_with_workers(self._bookmark).only_findings().json()]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        marks = _marks(item)
        if self._every_test and not item.get_closest_marker("devguard"):
            marks = {"mode": "strict"}
        if marks is not None:
            self._outside_tests += _native.take_strict_failures()
            self._restore.enter_context(self._options(marks))
            self._bookmark = _native.Bookmark()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        limits = {name: value for name, value in (_marks(item) or {}).items() if name in _LIMITS}
        with scopes.budget(**limits) if limits else contextlib.nullcontext():
            yield
        self._fail_if_blind()

    # The errors of a TestCase or a subtest are recorded and never raised, so they first show here.
    # This runs after pytest has fetched them, and before it makes the report.
    @pytest.hookimpl(specname="pytest_runtest_makereport")
    def pytest_runtest_makereport_outcome(self, call: pytest.CallInfo[None]) -> None:
        try:
            self._judge(call.excinfo.value if call.excinfo else None)
        except (pytest.fail.Exception, pytest.skip.Exception):
            call.excinfo = pytest.ExceptionInfo.from_current()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report = yield
        _point_at_test(item, call, report)
        item.stash[_FAILED] = item.stash.get(_FAILED, False) or report.failed
        if report.when == "teardown" and self._guarding:
            found = _native.report_with_workers(self._bookmark)
            # If a passing test has raised a finding, the test expected that error.
            found = found if item.stash[_FAILED] else found.without_expected()
            report.devguard = [found.only_findings().json()] if found.finding_texts() else []
            # Faults at import time belong to no test, and have no other way out of an xdist worker.
            report.devguard += [
                text for text in self._at_import if _native.read_report(text).finding_texts()
            ]
            self._at_import = []
            self._restore.close()
        return report

    def finish(self, session: pytest.Session, reports: list[str], seconds: float) -> None:
        for note in self._outside_tests:
            _native.count_strict_failure(note)
        if hasattr(self._config, "workerinput") or not self._every_test:
            return
        found = _merged([*reports, *self._at_import], seconds)
        texts = {"report": found.json(), "sarif": found.sarif(os.fsencode(self._config.rootpath))}
        baseline = self._path("baseline")
        if (
            baseline
            and self._updating
            and session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        ):
            texts["baseline"] = found.baseline(os.fsencode(baseline.parent.resolve()))
        for kind, path in self._outputs().items():
            try:
                if kind in texts:
                    output.write(kind, path, texts[kind])
            except OptionError as error:
                print_line(error)
                session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR


_FAILED = pytest.StashKey[bool]()
