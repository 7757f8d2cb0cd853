"""Loading a damaged library kills the process, so each one ends in a checksum."""

import hashlib
import os
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _checksum(library: Path, content: bytes) -> bytes:
    # With the name, so that one library cannot pass for another.
    return hashlib.sha256(os.fsencode(library.name) + content).digest()


def is_intact(library: Path) -> bool:
    try:
        content = library.read_bytes()
    except OSError:
        return False
    return content[-_CHECKSUM_BYTES:] == _checksum(library, content[:-_CHECKSUM_BYTES])


def publish(draft: Path, library: Path) -> None:
    draft.chmod(draft.stat().st_mode & 0o755)  # One that others can write to would not be loaded.
    with draft.open("r+b") as file:
        # The loader ignores what follows the library, and one rename publishes both.
        file.write(_checksum(library, file.read()))
        file.flush()
        os.fsync(file)
    draft.replace(library)
