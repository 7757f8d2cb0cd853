"""The distributions in an environment, read without importing them."""

import ast
import contextlib
import os
import re
import sys
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import PathDistribution
from pathlib import Path
from typing import Any

from _devguard.doctor.checks import Version, parse_version


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    info: Path

    @property
    def site(self) -> Path:
        return self.info.parent

    @property
    def pin(self) -> str:
        return f"{self.name}=={self.version}"

    @cached_property
    def requirements(self) -> list[str]:
        metadata = PathDistribution(self.info)
        if not (
            metadata.read_text("METADATA") or metadata.read_text("PKG-INFO") or self.info.is_file()
        ):
            raise ValueError(f"{self.info} has no readable metadata")
        return metadata.requires or []

    def lowest(self, family: str) -> Version:
        """The lowest version that it accepts of a wheel, whatever that wheel's CUDA suffix."""
        pattern = re.compile(rf"{family}(?:-cu\d+)?\b[^;]*?[=>~]=\s*([\d.]+)")
        found = (pattern.match(requirement) for requirement in self.requirements)
        return min((parse_version(match[1]) for match in found if match), default=())

    @property
    def pip(self) -> str:
        # An environment that uv made has no pip.
        with contextlib.suppress(OSError):
            if (self.info / "INSTALLER").read_bytes().strip() == b"uv":
                return "uv pip"
        return "pip"

    def swap(self, old: str, new: str) -> str:
        """The command that puts one set of distributions in the place of another."""
        return (
            f"{self.pip} uninstall{' -y' * (self.pip == 'pip')} {old} && {self.pip} install {new}"
        )


def names_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def packages_in(folder: Path) -> list[Package]:
    # The folder's name is enough, so a package with corrupt metadata is still found.
    found = (re.match(r"([^-]+)-([^-]+?)(-.*)?\.(dist|egg)-info$", n) for n in names_in(folder))
    return [Package(m[1].lower().replace("_", "-"), m[2], folder / m[0]) for m in found if m]


def constants(path: Path) -> dict[str, Any]:
    """The literals that a generated module assigns, also those wrapped in one call."""
    values = {}
    for node in ast.parse(path.read_bytes(), str(path)).body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            value = node.value
            if isinstance(value, ast.Call) and value.args:
                value = value.args[0]
            with contextlib.suppress(ValueError):
                values[ast.unparse(target)] = ast.literal_eval(value)
    return values


class Environment:
    def __init__(self, sites: list[Path], prefix: Path | None) -> None:
        self.sites = sites
        self.prefix = prefix
        self.packages = [package for site in sites for package in packages_in(site)]

    @classmethod
    def current(cls) -> "Environment":
        sites = dict.fromkeys(Path(entry).absolute() for entry in sys.path)
        return cls(list(sites), Path(sys.prefix))

    @classmethod
    def at(cls, folder: Path) -> "Environment":
        """From a folder of packages, or the root of a virtual or conda environment."""
        folder = folder.resolve()
        os.listdir(folder)  # Or an unreadable folder would look like an empty environment.
        if sites := sorted({site.resolve() for site in folder.glob("lib/python3*/*-packages")}):
            return cls(sites, folder)
        return cls([folder], folder.parents[2] if folder.match("lib/python*/*-packages") else None)

    def find_all(self, pattern: str) -> list[Package]:
        return [package for package in self.packages if re.fullmatch(pattern, package.name)]

    def find(self, pattern: str) -> Package | None:
        """The match that `import` would reach first."""
        return next(iter(self.find_all(pattern)), None)

    @cached_property
    def wheel_folders(self) -> list[Path]:
        return [folder for site in self.sites for folder in sorted(site.glob("nvidia/*/lib"))]

    @property
    def conda_folders(self) -> list[Path]:
        is_conda = self.prefix and os.path.isdir(self.prefix / "conda-meta")
        return [self.prefix / "lib"] if self.prefix and is_conda else []
