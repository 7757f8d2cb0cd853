"""Which GPUs the libraries in this process have code for, as their fat binaries say."""

import contextlib
import mmap
import os
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from _devguard.doctor.checks import Version

_MAGIC = struct.pack("<IHH", 0xBA55ED50, 1, 16)  # With the version and the header's size.
_HEADER = struct.Struct("<8xQ")  # The size of the entries that follow.
_ENTRY = struct.Struct("<H2xIQ12xI8xQ")  # Kind, own size, code's size, architecture and flags.
_PTX, _MACHINE_CODE = 1, 2
_SUFFIXES = {1 << 20: "a", 1 << 21: "f"}
_MAPPING = re.compile(r"^(\w+)-(\w+) r..p \S+ \S+ \d+ +(/.*)$", re.MULTILINE)


@dataclass(frozen=True, order=True)
class Architecture:
    is_ptx: bool
    capability: Version
    suffix: str = ""  # "a" is for that one GPU, and "f" for its family.

    def __str__(self) -> str:
        major, minor = self.capability
        return f"{'compute' if self.is_ptx else 'sm'}_{major}{minor}{self.suffix}"

    def runs_on(self, gpu: Version) -> bool:
        if self.suffix == "a":
            return self.capability == gpu
        # The driver compiles PTX for any later GPU. Machine code stays within its major version.
        is_portable = self.is_ptx and not self.suffix
        return self.capability <= gpu and (is_portable or self.capability[0] == gpu[0])


def _parse(data: bytes | mmap.mmap, start: int, stop: int) -> Iterator[Architecture]:
    while 0 <= (start := data.find(_MAGIC, start, stop)) <= stop - _HEADER.size:
        entry = start + _HEADER.size
        end = entry + _HEADER.unpack_from(data, start)[0]
        # Other data may hold the magic number too.
        start = end if end <= stop else entry
        while entry + _ENTRY.size <= start:
            kind, size, code_size, number, flags = _ENTRY.unpack_from(data, entry)
            if size < _ENTRY.size:
                break
            if kind in (_PTX, _MACHINE_CODE):
                suffix = "".join(letter for bit, letter in _SUFFIXES.items() if flags & bit)
                yield Architecture(kind == _PTX, divmod(number, 10), suffix)
            entry += size + code_size


def in_file(path: str) -> Iterator[Architecture]:
    with open(path, "rb") as file:
        section = ELFFile(file).get_section_by_name(".nv_fatbin")
        if section is not None:
            with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                start = section["sh_offset"]
                # Not only that section: cuFFT has a stub there, and its kernels among its data.
                yield from _parse(data, start, len(data))
                yield from _parse(data, 0, start)


def _in_memory(ranges: list[range]) -> Iterator[Architecture]:
    # The table of sections is not mapped, so everything is searched. Where a pointer would crash
    # on a bad page, this file gives an error.
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        for span in ranges:
            with contextlib.suppress(OSError):
                data = os.pread(memory.fileno(), len(span), span.start)
                yield from _parse(data, 0, len(data))


def _loaded_libraries() -> dict[str, list[range]]:
    """Each one's path, and the addresses at which it can be read."""
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    with_code = set(re.findall(r"^\S+ r.xp \S+ \S+ \d+ +(/.*)$", maps, re.MULTILINE))
    libraries: dict[str, list[range]] = {}
    for start, end, path in _MAPPING.findall(maps):
        if path in with_code:
            libraries.setdefault(path, []).append(range(int(start, 16), int(end, 16)))
    return libraries


def without_code_for(gpu: Version) -> dict[Path, list[Architecture]]:
    """The loaded libraries that have GPU code, but none that runs on this GPU."""
    found = {}
    for path, ranges in _loaded_libraries().items():
        built: set[Architecture] = set()
        with contextlib.suppress(OSError, ELFError, ValueError):
            # An extension that was built in a temporary folder outlives its file.
            for architecture in in_file(path) if os.path.exists(path) else _in_memory(ranges):
                if architecture.runs_on(gpu):
                    break
                built.add(architecture)
            else:
                if built:
                    found[Path(path.removesuffix(" (deleted)"))] = sorted(built)
    return found
