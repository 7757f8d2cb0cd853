"""Runs seeded random file operations in each folder under the working one, and prints each result."""

import errno
import os
import random
import shutil
import stat
import sys
from pathlib import Path

NAMES = ["a", "b", "c", "d"]
FLAGS = [os.O_CREAT, os.O_EXCL, os.O_TRUNC, os.O_APPEND, os.O_NOFOLLOW]


def plant(folder, rng, depth=3):
    """Links lead only downwards, so that none leaves the folder, wherever it is moved."""
    folder.mkdir(parents=True)
    for name in NAMES:
        kind = rng.random()
        if kind < 0.45 and depth:
            plant(folder / name, rng, depth - 1)
        elif kind < 0.75:
            (folder / name).write_text(f"original {rng.random()}")
        elif kind < 0.87:
            (folder / name).symlink_to("/".join(rng.choices(NAMES, k=rng.randint(1, 2))))


def entries_of(folder):
    return sorted(os.scandir(folder), key=lambda entry: entry.name)


def describe(path):
    status = os.lstat(path)
    if stat.S_ISLNK(status.st_mode):
        return os.readlink(path)
    if stat.S_ISDIR(status.st_mode):
        entries = entries_of(path)
        return status.st_mode, [(e.name, e.is_symlink(), describe(e.path)) for e in entries]
    return status.st_mode, Path(path).read_bytes() if stat.S_ISREG(status.st_mode) else None


def operate(rng, top):
    def name():
        parts = rng.choices(NAMES, k=rng.choice([1, 1, 2, 2, 3]))
        if rng.random() < 0.1:
            parts += ["..", rng.choice(NAMES)]
        return rng.choice(["", "", "./", f"{top}/"]) + "/".join(parts)

    def write():
        flags = sum(rng.sample(FLAGS, 2)) | rng.choice([os.O_WRONLY, os.O_RDWR])
        with open(os.open(a, flags), "wb") as file:
            file.write(str(rng.random())[: rng.randint(1, 9)].encode())

    def on_descriptor(action):
        descriptor = os.open(a, os.O_RDONLY)
        try:
            return action(descriptor)
        finally:
            os.close(descriptor)

    def change_open_folder(folder):
        identity = os.fstat(folder)
        rng.choice([os.mkdir, os.unlink, os.rmdir])(rng.choice(NAMES), dir_fd=folder)
        return sorted(os.listdir(folder)), os.path.samestat(identity, os.fstat(folder))

    def work_inside():
        os.chdir(a)
        try:
            Path(rng.choice(NAMES)).write_text("inside")
            return os.path.relpath(os.getcwd(), top), sorted(os.listdir())
        finally:
            os.chdir(top)

    def set_time():
        os.utime(a, (1, moment := rng.randrange(10**9)))
        return os.stat(a).st_mtime == moment

    a, b, slash = name(), name(), "/" * (rng.random() < 0.1)
    mode = rng.choice([0o700, 0o750, 0o755])
    operations = {
        "write": write,
        "replace": lambda: Path(a).write_text("new"),
        "read": lambda: Path(a).read_bytes(),
        "stat": lambda: (os.stat(a + slash).st_mode, os.lstat(a + slash).st_mode),
        "access": lambda: os.access(a, os.X_OK),
        "list": lambda: [(e.name, e.is_dir(), e.is_file()) for e in entries_of(a)],
        "mkdir": lambda: os.mkdir(a + slash),
        "makedirs": lambda: os.makedirs(a, exist_ok=True),
        "rmdir": lambda: os.rmdir(a + slash),
        "unlink": lambda: os.unlink(a + slash),
        "rmtree": lambda: ".." in a or shutil.rmtree(a),
        "rename": lambda: os.rename(a, b),
        "move": lambda: os.rename(rng.choice(NAMES) + slash, b),
        "link": lambda: os.link(a, b),
        "symlink": lambda: os.symlink("/".join(rng.choices(NAMES, k=rng.randint(1, 2))), a),
        "readlink": lambda: os.readlink(a),
        "realpath": lambda: os.path.relpath(os.path.realpath(a, strict=True), top),
        "truncate": lambda: os.truncate(a, rng.randrange(20)),
        "chmod": lambda: os.chmod(a, mode),
        "fchmod": lambda: on_descriptor(lambda descriptor: os.chmod(descriptor, mode)),
        "utime": set_time,
        "copy": lambda: shutil.copy2(a, b) and None,
        "at": lambda: on_descriptor(change_open_folder),
        "chdir": work_inside,
    }
    chosen = rng.choice(list(operations))
    try:
        result = operations[chosen]()
    except OSError as error:
        result = errno.errorcode.get(error.errno)
        # Which of two faults a rename reports first is up to the kernel.
        if chosen in ("rename", "move"):
            result = "fails"
    return f"{chosen} {a}{slash} {b}: {result}".replace(top, "")


if __name__ == "__main__":
    for top in sorted(map(os.path.abspath, os.listdir())):
        os.chdir(top)
        rng = random.Random(os.path.basename(top))
        for _ in range(int(sys.argv[1])):
            print(operate(rng, top))
        print(os.path.basename(top), describe("."))
