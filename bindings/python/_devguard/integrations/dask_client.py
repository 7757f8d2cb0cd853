"""A Dask client's side: installs the plugin, and gathers what the workers find."""

import contextlib
import importlib
import json
import warnings
from collections.abc import Collection, Iterable
from typing import Any

from _devguard import _native, errors, locks
from _devguard.config import install_source
from _devguard.errors import DeviceError
from _devguard.integrations import dask_worker
from _devguard.reports import results
from _devguard.startup import arming

FORWARDED = ("mode", "simulate", "suppress", "user_code")
FETCH_TIMEOUT = 10
_lock = locks.Lock()  # Of what the workers have sent.

_Choice = tuple[str, str, str, list[str]]  # The worker, its host, its GPU, and those that it sees.


def _plugin(options: dict[str, object]) -> Any:
    base: Any = importlib.import_module("distributed").WorkerPlugin
    topic, client_process = dask_worker.TOPIC, dask_worker.identity()
    install = install_source.command()

    # Defined in here, it is pickled by value, so a worker without devguard can still say so.
    class Devguard(base):  # type: ignore[misc]
        name = "devguard"

        def setup(self, worker: Any) -> None:
            try:
                module = importlib.import_module("_devguard.integrations.dask_worker")
            except ImportError as error:
                reason = f"worker {worker.name} is not guarded: {error}. Run there: {install}"
                worker.log_event(topic, {"unguarded": reason})
                return
            if module.identity() != client_process:
                module.guard(worker, options)

    return Devguard()


def _by_place(findings: Iterable[Any]) -> dict[object, Any]:
    return {(f["rule"], f["action"], *f["site"].values()): f for f in findings}


def _shares_a_gpu(choices: Collection[_Choice]) -> bool:
    return len({choice[1:3] for choice in choices}) < len(choices)


class _Cluster:
    def __init__(self, client: Any) -> None:
        self.client = client
        self._reports: dict[str, dict[str, Any]] = {}
        self._faults: dict[str, dict[object, Any]] = {}  # Some may be newer than the report.
        self._choices: dict[str, _Choice] = {}  # By the worker's address.
        self._first_uses: dict[str, tuple[str, int, str]] = {}
        self._said: set[object] = set()
        self._gaps: list[dict[str, str]] = []

    async def on_event(self, event: tuple[float, dict[str, Any]]) -> None:
        self._take(event[1])
        if event[1].get("choice") and _shares_a_gpu(list(self._choices.values())):
            with contextlib.suppress(OSError):
                self._compare_gpus(await self.client.scheduler.ncores())

    def _first(self, key: object) -> bool:
        with _lock.held():
            new = key not in self._said
            self._said.add(key)
        return new

    def _take(self, message: dict[str, Any]) -> None:
        if reason := message.get("unguarded"):
            if self._first(reason):
                self._gaps.append({"part": "cluster", "reason": reason})
                warnings.warn(f"devguard: {reason}", errors.DeviceWarning, stacklevel=1)
            return
        if message["process"] == dask_worker.identity():
            return  # A worker that runs in this process is already in this process's report.
        content = json.loads(message["report"])
        with _lock.held():
            latest = self._reports.get(message["process"], content)
            self._reports[message["process"]] = max(latest, content, key=lambda r: r["run_seconds"])
            faults = (finding for finding in content["findings"] if finding["severity"] != "advice")
            self._faults.setdefault(message["process"], {}).update(_by_place(faults))
        texts = _native.read_report(message["report"]).finding_texts()
        for finding, text in zip(content["findings"], texts, strict=True):
            site, witness = finding["site"], finding["witnesses"][0]
            if finding["severity"] != "advice" and self._first(
                (finding["rule"], site["file"], site["line"])
            ):
                seen = (
                    f"First seen on {witness['process']}, {witness['gpu'] or 'no GPU'}, in "
                    f"task {witness['task']}."
                )
                errors.warn(f"{text}\n  {seen}", site["file"], site["line"])
        if message.get("choice") and "address" in message:
            (gpu, visible, site), process = message["choice"], content["processes"][0]
            self._first_uses[message["address"]] = site
            self._choices[message["address"]] = (
                process["worker"],
                process["host"],
                gpu,
                [*visible],
            )

    def _compare_gpus(self, workers: Collection[str]) -> None:
        """`workers` has to come from the scheduler, since a client's cached list is partial."""
        # A GPU only counts as idle once every worker has shown which one it uses.
        if not all(address in self._choices for address in workers):
            return
        choices = [self._choices[address] for address in workers]
        if _shares_a_gpu(choices) and self._first(frozenset(c[:3] for c in choices)):
            with contextlib.suppress(DeviceError):  # Strict mode has counted it.
                _native.flag_shared_workers(choices, *self._first_uses[min(workers)])

    def reports(self) -> list[_native.Report]:
        """Fresh from the workers that answer, and as last heard from the others."""
        if self.client.status == "running" and not self.client.asynchronous:
            fetched = {}
            with contextlib.suppress(OSError):
                fetched = self.client.run(
                    dask_worker.snapshot, on_error="ignore", callback_timeout=FETCH_TIMEOUT
                )
            logged = (message for _, message in self.client.get_events(dask_worker.TOPIC))
            # A whole report replaces those that its process has sent before.
            latest = {
                m["process"] if "choice" in m else m.get("unguarded") or m["report"]: m
                for m in [*logged, *fetched.values()]
            }
            for message in latest.values():
                self._take(message)
            self._compare_gpus(self.client.nthreads())
        gaps = {"schema": 1, "findings": [], "transfers": [], "unavailable": self._gaps}
        contents = [gaps]
        with _lock.held():
            for process, content in self._reports.items():
                findings = self._faults[process] | _by_place(content["findings"])
                contents.append(content | {"findings": list(findings.values())})
        return [_native.read_report(json.dumps(content)) for content in contents]


def _keep_file_names(client: Any) -> None:
    """Newer cloudpickles blank the file name of a function that they send, and a site needs it."""

    # By value, like the plugin: the scheduler pickles tasks again, and needs no devguard.
    def patch() -> None:
        table = importlib.import_module("cloudpickle").Pickler._dispatch_table
        code_type = type((lambda: None).__code__)
        reduce = table[code_type]

        def reduce_with_name(code: Any) -> tuple[object, ...]:
            make, fields = reduce(code)
            named = (
                code.co_filename if type(f) is str and f == "<dynamic-code>" else f for f in fields
            )
            return make, tuple(named)

        if reduce.__name__ != reduce_with_name.__name__:
            table[code_type] = reduce_with_name

    patch()
    client.run_on_scheduler(patch)


_clusters: dict[str, _Cluster] = {}


def attach(client: Any) -> None:
    """Guard every worker of the client's cluster, now and later, with this process's options."""
    if client.asynchronous:
        raise TypeError("devguard.dask.attach() takes a synchronous Client.")
    cluster = _clusters.setdefault(client.scheduler.address, _Cluster(client))
    if cluster.reports not in results.other_processes:
        results.other_processes.append(cluster.reports)
    cluster.client = client
    _keep_file_names(client)
    client.subscribe_topic(dask_worker.TOPIC, cluster.on_event)
    options = {name: value for name, value in arming.settings_in_force.items() if name in FORWARDED}
    client.register_plugin(_plugin(options | {"summary": "never"}))
