"""How to install this devguard again. It is on no package index, so its name would not do."""

import json
import os
import shlex
from importlib import metadata
from urllib.parse import unquote, urlsplit

DISTRIBUTION = "torch-devguard"


def _source() -> str:
    """The wheel, checkout or repository that the installer has recorded, if it is still there."""
    try:
        record = json.loads(metadata.distribution(DISTRIBUTION).read_text("direct_url.json") or "")
    except (metadata.PackageNotFoundError, ValueError):
        return ""
    url = urlsplit(record["url"])
    if url.scheme == "file" and not os.path.exists(unquote(url.path)):
        return ""
    if vcs := record.get("vcs_info"):
        return f"{vcs['vcs']}+{record['url']}@{vcs['commit_id']}"
    return unquote(url.path) if url.scheme == "file" else str(record["url"])


def command(*flags: str) -> str:
    source = _source()
    install = shlex.join(["pip", "install", *flags, source or "."])
    return install if source else f"{install}  # In a checkout of devguard."
