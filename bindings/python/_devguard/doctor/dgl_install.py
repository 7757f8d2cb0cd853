"""Which CUDA build of DGL fits this torch, CUDA and installer, if any does."""

import importlib.metadata
import sys
from pathlib import Path
from typing import Any

# The last torch for which DGL published builds, and the CUDA versions that it offered for each.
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


def install_command(torch_version: str, cuda: str, installer: str) -> str:
    if installer == "conda":
        return f"conda install -c dglteam/label/th{torch_version.replace('.', '')}_cu{cuda} dgl"
    pip = "uv pip" if installer == "uv" else "pip"
    page = f"https://data.dgl.ai/wheels/torch-{torch_version}/cu{cuda}/repo.html"
    return f"{pip} install --force-reinstall --no-deps --no-index dgl -f {page}"


def advice(dgl_version: str, torch: Any) -> tuple[str, str]:
    """The message and the command."""
    version = ".".join(torch.__version__.split(".")[:2])
    cuda = (torch.version.cuda or "").replace(".", "")
    cause = (
        f"DGL {dgl_version} was built without its CUDA API, like every DGL on the package index."
    )
    installer = _installer()
    if cuda in BUILDS.get(version, ()):
        return cause, install_command(version, cuda, installer)
    newest = max(BUILDS)
    pin = {
        "conda": "conda install pytorch=2.4.0 pytorch-cuda=12.1 -c pytorch -c nvidia",
        "uv": "uv pip install torch==2.4.0",
    }
    return (
        f"{cause}\nNo official CUDA build exists for torch {version}, and there is no "
        f"package named dgl-cu{cuda or '122'}.\n"
        "Keep the graph and its features on the CPU, build DGL from source with "
        f"-DUSE_CUDA=ON, or use torch {newest} in a new environment:",
        f"{pin.get(installer, 'pip install torch==2.4.0 dgl')} && "
        f"{install_command(newest, '121', installer)}",
    )
