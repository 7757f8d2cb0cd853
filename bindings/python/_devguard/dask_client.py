"""A Dask client's side: installs the plugin, and gathers what the workers find."""

import contextlib
import importlib
import json
import threading
import warnings
from typing import Any

from _devguard import _native, arming, dask_worker, errors, results
from _devguard.errors import DeviceError

FORWARDED = ("mode", "simulate", "suppress", "user_code")
FETCH_TIMEOUT = 10


def _plugin(options: dict[str, object]) -> Any:
    base: Any = importlib.import_module("distributed").WorkerPlugin
    topic, client_process = dask_worker.TOPIC, dask_worker.identity()

    # Defined in here, it is pickled by value, so a worker without devguard can still say so.
    class Devguard(base):  # type: ignore[misc]
        name = "devguard"

        def setup(self, worker: Any) -> None:
            try:
                module = importlib.import_module("_devguard.dask_worker")
            except ImportError as error:
                worker.log_event(
                    topic,
                    {
                        "unguarded": (
                            f"worker {worker.name} is not guarded: {error}. Run there: pip "
                            "install torch-devguard"
                        )
                    },
                )
                return
            if module.identity() != client_process:
                module.guard(worker, options)

    return Devguard()


class _Cluster:
    def __init__(self, client: Any) -> None:
        self.client = client
        self._lock = threading.Lock()
        self._reports: dict[str, dict[str, Any]] = {}
        self._choices: dict[str, tuple[str, str, str, list[str]]] = {}
        self._said: set[object] = set()
        self._gaps: list[dict[str, str]] = []

    def on_event(self, event: tuple[float, dict[str, Any]]) -> None:
        self._take(event[1])

    def _first(self, key: object) -> bool:
        with self._lock:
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
            return  # A worker in this process shares its report.
        content = json.loads(message["report"])
        with self._lock:
            latest = self._reports.get(message["process"], content)
            self._reports[message["process"]] = max(latest, content, key=lambda r: r["run_seconds"])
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
        if message["choice"]:
            self._compare_gpus(content["processes"][0], *message["choice"])

    def _compare_gpus(
        self, process: dict[str, Any], gpu: str, visible: list[str], site: Any
    ) -> None:
        self._choices[process["worker"]] = (process["worker"], process["host"], gpu, list(visible))
        workers = {
            f"worker {w['name']}"
            for w in self.client._scheduler_identity.get("workers", {}).values()
        }
        choices = [
            choice for name, choice in list(self._choices.items()) if name in workers or not workers
        ]
        shares = len({choice[1:3] for choice in choices}) < len(choices)
        # A GPU only counts as idle once every worker has shown which one it uses.
        if shares and workers <= self._choices.keys() and self._first(frozenset(self._choices)):
            with contextlib.suppress(DeviceError):  # Strict mode has counted it.
                _native.flag_shared_workers(choices, *site)

    def reports(self) -> list[_native.Report]:
        """Fresh from the workers that answer, and as last heard from the others."""
        if self.client.status == "running" and not self.client.asynchronous:
            fetched = {}
            with contextlib.suppress(OSError):
                fetched = self.client.run(
                    dask_worker.snapshot, on_error="ignore", callback_timeout=FETCH_TIMEOUT
                )
            # Each report holds all that its process has sent before.
            logged = (message for _, message in self.client.get_events(dask_worker.TOPIC))
            latest = {m.get("unguarded") or m["process"]: m for m in [*logged, *fetched.values()]}
            for message in latest.values():
                self._take(message)
        gaps = {"schema": 1, "findings": [], "transfers": [], "unavailable": self._gaps}
        return [
            _native.read_report(json.dumps(content)) for content in [gaps, *self._reports.values()]
        ]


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
