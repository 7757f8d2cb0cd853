"""Words for the ways in which a library can be wrong, and the cure for each."""

import os
import shlex
from collections.abc import Iterable, Sequence

from _devguard.doctor import elf, releases
from _devguard.doctor.checks import Check, Status, dotted, listed
from _devguard.doctor.loader import LIBRARY_PATH, Copy, Loader, Loading, library_path


def _prepend(copies: Iterable[Copy]) -> str:
    folders = ":".join(dict.fromkeys(str(copy.path.parent) for copy in copies))
    return f"export {LIBRARY_PATH}={shlex.quote(folders)}${{{LIBRARY_PATH}:+:${LIBRARY_PATH}}}"


def absent(
    subject: str, status: Status, who: str, names: Sequence[str], loader: Loader, install: str
) -> Check:
    """Libraries that the loader does not find: a wrong path, a wrong version, or none at all."""
    exact = {c.path.name: c for c in reversed(loader.installed) if c.path.name in names}
    lines = [f"{who} needs {listed(names)}."]
    if len(exact) == len(names):
        lines += [f"Wrong path: {exact[name]} is where the loader does not look." for name in names]
        return Check(subject, status, "\n".join(lines), _prepend(exact[name] for name in names))
    lacking = [name for name in names if name not in exact]
    others = next(filter(None, map(loader.copies, lacking)), None)
    if others:
        lines.append(f"Wrong version: this machine has {listed(map(str, others))}.")
        lines.append("No path setting cures that.")
    else:
        lines.append(
            f"Not installed: no version of {listed(map(releases.stem, lacking))} was found."
        )
    return Check(subject, status, "\n".join(lines), install)


def unshadow(winner: Copy) -> str:
    """The command that takes a copy out of the loader's way, if a variable put it there."""
    if winner.route == "LD_PRELOAD":
        entries = os.environ["LD_PRELOAD"].replace(":", " ").split()
        variable, kept = "LD_PRELOAD", [entry for entry in entries if entry != str(winner.path)]
    else:
        entries, folder = library_path(), os.path.realpath(winner.path.parent)
        variable, kept = LIBRARY_PATH, [e for e in entries if os.path.realpath(e) != folder]
    if kept == entries:
        return ""
    return f"export {variable}={shlex.quote(':'.join(kept))}" if kept else f"unset {variable}"


def outdated(subject: str, need: str, winner: Copy, better: Copy | None, install: str) -> Check:
    """The loader picks a copy that is too old."""
    lines = [need, f"The loader picks {winner}, through {winner.route}."]
    if not better:
        lines.append("Wrong version: no copy that fits is installed.")
        hint = " && ".join(filter(None, [unshadow(winner), install]))
        return Check(subject, "fault", "\n".join(lines), hint)
    lines.append(f"Wrong path: it shadows {better}, which fits.")
    if winner.route == "an earlier load" and not unshadow(winner):
        hint = f"import ctypes; ctypes.CDLL({str(better.path)!r})  # before the other imports"
    else:
        hint = unshadow(winner) or _prepend([better])
    return Check(subject, "fault", "\n".join(lines), hint)


def exports(copy: Copy, symbol: str) -> bool:
    try:
        elf.read(copy.path)
    except elf.UnreadableError:
        return False
    return symbol in elf.symbols(copy.path, symbol[:-1])


def lacks_symbol(
    subject: str, user: str, symbol: str, winner: Copy, loader: Loader, install: str
) -> Check:
    rivals = [c for c in loader.copies(winner.path.name) if not c.path.samefile(winner.path)]
    better = next(
        (c for c in rivals if c.version[:1] == winner.version[:1] and exports(c, symbol)), None
    )
    need = f"{user} needs {symbol} from {releases.stem(winner.path.name)}."
    return outdated(subject, need, winner, better, install)


def old_jit_linker(subject: str, loading: Loading, loader: Loader, pip: str) -> list[Check]:
    # Its symbols carry the minor release, so an older copy of the same soname does not do.
    for name, winner in loading.picked.items():
        if releases.stem(name) != "libnvJitLink":
            continue
        offered = elf.symbols(winner.path, "__nvJitLink")
        for user in loading.users.get(name, []):
            if lacking := sorted(elf.symbols(user, "__nvJitLink") - offered):
                install = upgrade(pip, winner)
                return [lacks_symbol(subject, user.name, lacking[0], winner, loader, install)]
    return []


def upgrade(pip: str, copy: Copy) -> str:
    """The command that brings the newest wheel with the same soname."""
    name = copy.path.name
    majors = releases.cuda_of(f"{releases.stem(name)}.so.{dotted(copy.version[:1])}") or [(12,)]
    return f"{pip} install --upgrade {releases.wheel(name, majors[-1][0])}"
