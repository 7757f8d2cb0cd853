"""Sets what each framework needs against what the machine and the loader give it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from _devguard.doctor import elf, faults, releases
from _devguard.doctor.checks import Check, Status, Version, dotted, listed
from _devguard.doctor.fat_binaries import Architecture
from _devguard.doctor.frameworks import READERS, Needs
from _devguard.doctor.loader import Copy, Loader, Loading
from _devguard.doctor.machine import INSTALL_DRIVER, Machine
from _devguard.doctor.packages import Environment, Package

# What reading a damaged package raises.
_DAMAGE = (OSError, ValueError, SyntaxError, LookupError, TypeError, elf.UnreadableError)


def _runs_on(architecture: str, capability: Version) -> bool:
    found = re.fullmatch(r"(sm_|compute_)?(\d+)\.?(\d)[af]?", architecture)
    if not found:
        return True
    return Architecture(found[1] != "sm_", (int(found[2]), int(found[3]))).runs_on(capability)


class Diagnosis:
    def __init__(
        self, environment: Environment, machine: Machine, loaded: Sequence[Path] = ()
    ) -> None:
        self.environment = environment
        self.machine = machine
        self.loader = Loader(environment, loaded)
        self.needs: dict[str, Needs] = {}
        self.loadings: dict[str, Loading] = {}

    def installed(self) -> list[str]:
        return [name for name, (pattern, _) in READERS.items() if self.environment.find(pattern)]

    def framework(self, name: str) -> list[Check]:
        """Its description, and then its problems. Nothing if it is not installed."""
        pattern, read = READERS[name]
        package = self.environment.find(pattern)
        if package is None:
            return []
        try:
            _ = package.requirements
            needs = self.needs[name] = read(package, self.environment, self.machine)
            loading = self.loader.load(needs.linked, needs.opened, needs.preloaded, needs.fallback)
            self.loadings[name] = loading
            if not needs.cuda:
                needs.cuda = self._linked_release(loading)
            problems = [*self._problems(name, package, needs, loading), *needs.remarks]
        except _DAMAGE as error:
            return [self._damaged(name, package, error)]
        if needs.cuda:
            cudnn = f" and cuDNN {dotted(needs.cudnn)}" if needs.cudnn else ""
            kernels = f"\nIt has code for {' '.join(needs.architectures)}." * bool(
                needs.architectures
            )
            summary = f"{needs.title} is built for CUDA {dotted(needs.cuda)}{cudnn}.{kernels}"
        else:
            summary = f"{needs.title} is built without CUDA."
        return [Check(name, "note" if problems else "ok", summary), *problems]

    @staticmethod
    def _linked_release(loading: Loading) -> Version:
        names = [*loading.picked, *loading.missing]
        telling = (n for n in names if releases.stem(n) in ("libcudart", "libcublas"))
        return next((cuda for name in telling for cuda in releases.cuda_of(name)), ())

    def _damaged(self, name: str, package: Package, error: Exception) -> Check:
        reason = f"it lacks the entry {error}" if isinstance(error, KeyError) else str(error)
        # The damaged file may belong to one of NVIDIA's wheels.
        if found := re.search(r"/nvidia/\w+/lib/(\S+)", reason):
            family = releases.wheel_family(found[1])
            package = self.environment.find(rf"{family}(-cu\d+)?") or package
        message = f"{package.name} {package.version} is corrupt or unreadable: {reason}."
        hint = f"{package.pip} install --force-reinstall --no-deps {package.pin}"
        return Check(name, "fault", message, hint)

    def _problems(
        self, name: str, package: Package, needs: Needs, loading: Loading
    ) -> Iterator[Check]:
        machine = self.machine
        if not needs.cuda:
            if machine.gpus and not needs.other_vendor:
                message = f"{needs.title} has no CUDA support, so it leaves the GPU idle."
                yield Check(name, "warning", message, needs.replace)
            return
        yield from self._hardware(name, needs)
        # Without a GPU, what is opened only for a GPU is never missed.
        at_run: Status = "fault" if machine.gpus else "warning"
        missing = [n for n in loading.missing if releases.stem(n) not in releases.DRIVER_LIBRARIES]
        if missing:
            status = "fault" if any(loading.missing[n] for n in missing) else at_run
            who = f"{needs.title} (CUDA {dotted(needs.cuda)})"
            yield faults.absent(name, status, who, missing, self.loader, needs.complete)
        elif loading.missing.get("libcuda.so.1"):
            message = f"{needs.title} cannot be imported without the driver's libcuda.so.1."
            yield Check(name, "fault", message, INSTALL_DRIVER)
        yield from faults.old_jit_linker(name, loading, self.loader, package.pip)
        for soname, copy in loading.picked.items():
            # A version of one number is only the soname's.
            known = releases.stem(soname) == "libcudnn" and len(copy.version) > 1
            if known and copy.version[:2] < needs.cudnn:
                rivals = (c for c in self.loader.copies(soname) if c.version[:1] == needs.cudnn[:1])
                better = next((c for c in rivals if c.version >= needs.cudnn), None)
                need = f"{needs.title} needs cuDNN {dotted(needs.cudnn)} or a later minor release."
                check = faults.outdated(name, need, copy, better, needs.complete)
                yield Check(name, at_run, check.message, check.hint)

    def _hardware(self, name: str, needs: Needs) -> Iterator[Check]:
        machine, major = self.machine, needs.cuda[0]
        libcuda = self.loader.find("libcuda.so.1")
        # From CUDA 11 on, a driver runs every minor release of its major one.
        too_old = machine.ceiling and machine.ceiling < (needs.cuda if major < 11 else (major,))
        if too_old and not (libcuda and "compat" in libcuda.path.parts):
            lowest = releases.LOWEST_DRIVER.get(major)
            yield Check(
                name,
                "fault",
                f"{needs.title} needs a driver for CUDA {dotted(needs.cuda)}"
                + (f", which is {lowest} or later.\n" if lowest else ".\n")
                + f"Wrong version: driver {machine.driver} stops at {dotted(machine.ceiling)}.",
                # Only these have builds for each major release.
                needs.replace
                if machine.ceiling >= (12,) and name != "tensorflow"
                else INSTALL_DRIVER,
            )
        lowest_gpu = releases.LOWEST_CAPABILITY.get(major, ())
        for gpu in dict.fromkeys(machine.gpus):
            has_code = any(_runs_on(built, gpu.capability) for built in needs.architectures)
            if gpu.capability < lowest_gpu or (needs.architectures and not has_code):
                message = (
                    f"{needs.title} has no code for {gpu.name}, "
                    f"whose compute capability is {dotted(gpu.capability)}."
                )
                yield Check(name, "fault", message, needs.replace)

    def driver_library(self) -> Iterator[Check]:
        copy = self.loader.find("libcuda.so.1")
        if copy and "stubs" in copy.path.resolve().parts:
            message = f"The loader picks {copy}, a stub that is only for linking."
            status: Status = "fault" if self.machine.gpus else "warning"
            yield Check("driver", status, message, faults.unshadow(copy))
        elif copy:
            yield Check("driver", "ok", f"The loader picks {copy}.")
        elif self.machine.gpus:
            names = ["libcuda.so.1"]
            yield faults.absent("driver", "fault", "CUDA", names, self.loader, INSTALL_DRIVER)

    def wheels(self) -> Iterator[Check]:
        """Faults among NVIDIA's own wheels. Call it after the frameworks."""
        owners = defaultdict(list)
        for package in self.environment.find_all(r"nvidia-(cudnn|nccl)-cu\d+|cupy-cuda\w+"):
            owners[package.site, re.sub(r"-cu(da)?\d\w*$", "", package.name)].append(package)
        for rivals in owners.values():
            if len(rivals) > 1:
                message = f"{listed(p.pin for p in rivals)} overwrite each other's files."
                yield Check("wheels", "warning", f"{message}\nKeep one, and install it again.")
        judged = {
            copy.path for loading in self.loadings.values() for copy in loading.picked.values()
        }
        for folder in self.environment.wheel_folders:
            for path in set(folder.glob("libcusparse.so.*")) - judged:
                try:
                    loading = self.loadings["wheels"] = self.loader.load([path])
                    yield from faults.old_jit_linker("wheels", loading, self.loader, "pip")
                except elf.UnreadableError as error:
                    yield Check("wheels", "fault", f"{error}.")

    def cudnn_and_cupti(self) -> Iterator[Check]:
        for subject, library in (("cuDNN", "libcudnn.so"), ("CUPTI", "libcupti.so")):
            if copies := self.loader.copies(library):
                yield Check(subject, "ok", "\n".join(map(str, copies)))
            else:
                yield Check(subject, "note", "It is not installed.")

    def picks(self) -> dict[Copy, list[str]]:
        """Each copy that gets loaded, and by which frameworks."""
        users: dict[Copy, list[str]] = defaultdict(list)
        for name, loading in self.loadings.items():
            for copy in loading.picked.values():
                users[copy].append(name)
        return dict(sorted(users.items(), key=lambda item: item[0].path.name))
