"""Which CUDA build of DGL fits this torch, CUDA and installer, if any does."""

import importlib.metadata
import sys
from pathlib import Path
from typing import Any

# DGL's newest CUDA build. It is the only one for a torch that devguard can guard.
NEWEST_DGL, NEWEST_TORCH, NEWEST_CUDA = "2.5.0", "2.6", "124"
# The CUDA versions that DGL offers for each older torch. The doctor meets those too.
BUILDS = {
    "2.1": ("118", "121"),
    "2.2": ("118", "121"),
    "2.3": ("118", "121"),
    "2.4": ("118", "121", "124"),
}


def _installer() -> str:
    if any(Path(sys.prefix, "conda-meta").glob("dgl-*.json")):
        return "conda"
    try:
        return (importlib.metadata.distribution("dgl").read_text("INSTALLER") or "pip").strip()
    except importlib.metadata.PackageNotFoundError:
        return "pip"


def _pip(installer: str) -> str:
    return "uv pip" if installer == "uv" else "pip"


def _page(torch_version: str, cuda: str) -> str:
    return f"https://data.dgl.ai/wheels/torch-{torch_version}/cu{cuda}/repo.html"


def install_command(torch_version: str, cuda: str, installer: str) -> str | None:
    """None if there is no build for this torch and CUDA."""
    if (torch_version, cuda) == (NEWEST_TORCH, NEWEST_CUDA):
        return newest_command(installer)
    if cuda not in BUILDS.get(torch_version, ()):
        return None
    if installer == "conda":
        return f"conda install -c dglteam/label/th{torch_version.replace('.', '')}_cu{cuda} dgl"
    page = _page(torch_version, cuda)
    return f"{_pip(installer)} install --force-reinstall --no-deps --no-index dgl -f {page}"


def newest_command(installer: str) -> str:
    """The package index's build of this torch has the right CUDA. DGL has no conda build for it."""
    wanted = f"torch=={NEWEST_TORCH}.0 dgl=={NEWEST_DGL}+cu{NEWEST_CUDA}"
    return f"{_pip(installer)} install {wanted} -f {_page(NEWEST_TORCH, NEWEST_CUDA)}"


def advice(dgl_version: str, torch: Any) -> tuple[str, str]:
    """The message and the command."""
    version = ".".join(torch.__version__.split(".")[:2])
    cuda = (torch.version.cuda or "").replace(".", "")
    cause = (
        f"DGL {dgl_version} was built without its CUDA API, like every DGL on the package index."
    )
    installer = _installer()
    if command := install_command(version, cuda, installer):
        return cause, command
    return (
        f"{cause}\nNo official CUDA build exists for torch {torch.__version__}, and there is no "
        f"package named dgl-cu{cuda or '122'}.\n"
        "Keep the graph and its features on the CPU, build DGL from source with "
        f"-DUSE_CUDA=ON, or use torch {NEWEST_TORCH} in a new environment:",
        newest_command(installer),
    )
