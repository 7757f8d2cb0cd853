"""The files of a run of `devguard fix`: the program sees its changes, and nobody else does."""

import os
import py_compile
import random
import shutil
import sqlite3
import subprocess
import sys
import textwrap
from pathlib import Path

import file_operations
import pytest

from _devguard import paths
from _devguard.fix import landlock
from _devguard.fix.sandbox import Sandbox


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name in "project", "home":
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in "XDG_CACHE_HOME", "TORCH_HOME", "PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX":
        monkeypatch.delenv(name, raising=False)
    return Path.cwd()


def plant(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(text))


def snapshot(folder="."):
    """A change of mode, owner, times or links shows in the ctime."""
    return {
        path: (path.lstat().st_ctime_ns, path.is_file() and path.read_bytes())
        for path in [Path(folder), *Path(folder).rglob("*")]
    }


def output_of(sandbox, version=None):
    run = sandbox.run(version or {}, dict(os.environ))
    assert run.status == 0, run.stderr.read_text()
    return run.stdout.read_text()


def python(source, *words):
    return [sys.executable, "-c", textwrap.dedent(source), *map(str, words)]


def run_twice(command):
    """Both runs have to print the same, and to leave the project as it was."""
    before = snapshot()
    with Sandbox(command, 200, []) as sandbox:
        first, second = output_of(sandbox), output_of(sandbox)
    assert snapshot() == before
    assert first == second
    return first


def regular_files(folder):
    return {
        Path(inside, name).relative_to(folder): Path(inside, name).read_bytes()
        for inside, _, names in os.walk(folder)
        for name in names
        if not Path(inside, name).is_symlink()
    }


def test_random_operations_have_the_results_of_real_ones(project, tmp_path):
    for seed in range(40):
        file_operations.plant(project / str(seed), random.Random(seed))
    real = shutil.copytree(project, tmp_path / "real", symlinks=True)
    command = [sys.executable, file_operations.__file__, "120"]
    expected = subprocess.run(command, cwd=real, capture_output=True, text=True, check=True)
    before, files = snapshot(), regular_files(project)
    with Sandbox(command, 200, []) as sandbox:
        run = sandbox.run({}, dict(os.environ))
        assert run.stderr.read_text() == ""
        lines = zip(run.stdout.read_text().splitlines(), expected.stdout.splitlines(), strict=True)
        for seen, wanted in lines:
            assert seen == wanted
        for path, copy in run.written.items():
            if copy is None:
                del files[path.relative_to(project)]
            else:
                files[path.relative_to(project)] = copy.read_bytes()
    assert files == regular_files(real)
    assert snapshot() == before


def test_shell_commands(project):
    plant({"old/1/2/3/4/5/6/7/deep": "x", "data/a": "a\n", "data/b": "b\n", "log": "first\n"})
    script = r"""set -e
        echo second >> log; cat log
        rm -rf old; test ! -e old
        mkdir -p new/inner; cp -a data new/inner; mv data moved; sed -i s/a/A/ moved/a
        (cd new/inner; /bin/pwd; tar cf ../all.tar data; cat ../../moved/*)
        ln -s new/inner short; tar tf short/../all.tar | sort; realpath short/data/b
        printf '#!/bin/sh -e\necho $0 $1\n' > new/tool; chmod +x new/tool
        new/tool one; PATH=new:$PATH env tool two
        cp /bin/echo new/say; new/say three
        mkfifo new/pipe; echo four > new/pipe & cat new/pipe
        env -i /bin/sh -c 'echo five > log'; cat log; echo six > /dev/null
        cat <(echo seven) "$(mktemp)"; touch -d 2001-01-01 moved/b; date -r moved/b +%Y
        find . -type f | sort
        """
    printed = run_twice(["bash", "-c", script])
    assert printed == subprocess.check_output(["bash", "-c", script], text=True)


def test_databases_arrays_and_processes():
    plant({"table.bin": "\1" * 8, "count": ""})
    with sqlite3.connect("runs.db") as database:
        database.executescript("pragma journal_mode=wal; create table runs (score)")
    database.close()
    program = """
        import ctypes, multiprocessing, os, shutil, socket, sqlite3, subprocess
        import numpy, safetensors.numpy

        def work(number):
            os.makedirs("out/deep", exist_ok=True)
            with sqlite3.connect("runs.db", timeout=100) as database, open("count", "a") as file:
                database.execute("insert into runs values (?)", [number])
                file.write("x")

        context = multiprocessing.get_context("fork")
        with context.Pool(4) as pool, context.Manager() as manager:
            pool.map(work, range(8), 1)
            assert list(manager.list([1])) == [1]
        print(sqlite3.connect("runs.db").execute("select sum(score) from runs").fetchone())
        print(open("count").read())
        numpy.memmap("table.bin", mode="r+")[:] += 1
        print(numpy.fromfile("table.bin", numpy.uint8).sum())
        # It renames its file without libc.
        safetensors.numpy.save_file({"w": numpy.ones(3)}, "table.bin")
        print(safetensors.numpy.load_file("table.bin")["w"].sum(), sorted(os.listdir("out")))
        ctypes.CDLL(shutil.copy(numpy.random.mtrand.__file__, "out/copy.so"))
        with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
            server.bind("out/" + "long" * 20)
            server.listen()
            client.connect("out/" + "long" * 20)
        os.environ.clear()
        os.system("echo one > count")
        subprocess.run("echo two >> count", shell=True, env={})
        opening = os.POSIX_SPAWN_OPEN, 1, "count", os.O_WRONLY | os.O_APPEND, 0
        os.waitpid(os.posix_spawnp("echo", ["echo", "three"], {}, file_actions=[opening]), 0)
        print(open("count").read().split())
        """
    assert run_twice(python(program)).splitlines() == [
        "(28,)",
        "xxxxxxxx",
        "16",
        "3.0 ['deep']",
        "['one', 'two', 'three']",
    ]


def test_written_has_the_results_and_nothing_else(project):
    plant({"kept": "", "gone": "", "log": "1", "old/a": "a", "helper.py": "x = 0"})
    program = """
        import helper, os, shutil, tempfile
        shutil.copy("helper.py", "saved")
        os.remove("gone"); os.rename("old", "new"); open("log", "a").write("2"); open("kept")
        open(tempfile.mkdtemp() + "/scratch", "w"); tempfile.mkstemp()
        """
    with Sandbox(python(program), 200, []) as sandbox:
        run = sandbox.run({project / "helper.py": b"x = 1"}, dict(os.environ))
        written = {os.path.relpath(p): copy and copy.read_text() for p, copy in run.written.items()}
        assert written.pop("saved") == "x = 0"
        assert written == {"gone": None, "old/a": None, "new/a": "a", "log": "12"}
        run.discard()
        assert not run.stdout.parent.exists()


def test_a_folder_keeps_its_order_and_the_layer_its_size():
    folder = Path("/dev/shm", f"devguard-test-{os.getpid()}")
    plant({folder / str(number): "" for number in random.Random(0).sample(range(999), 50)})
    program = """
        import os, sys
        os.chdir(sys.argv[1])
        before = os.listdir()
        open("new", "w")
        assert os.listdir() == [*before, "new"]
        with open("sparse", "r+b") as file:
            assert os.fstat(file.fileno()).st_blocks < 1000
            assert os.pread(file.fileno(), 9, 2**32 - 1) == b"\\0end"
        """
    try:
        with open(folder / "sparse", "wb") as file:
            os.pwrite(file.fileno(), b"end", 2**32)
        run_twice(python(program, folder))
        assert not (folder / "new").exists()
    finally:
        shutil.rmtree(folder)


def test_only_caches_and_writable_paths_are_really_written(project, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", ".")
    plant({"out/old": "", "one.csv": "", "other": "theirs"})
    Path("out/link").symlink_to("../other")
    program = """
        import os
        for name in "~/.cache/torch/hub/weights", "~/.cache/mine/checkpoint":
            os.makedirs(os.path.dirname(name := os.path.expanduser(name)), exist_ok=True)
            open(name, "w")
        os.makedirs("made/inner")
        for name in "made/inner/a", "tmp", "out/link", "later":
            open(name, "w").write("new")
        os.rename("made", "out/made"); os.replace("tmp", "one.csv"); os.remove("out/old")
        print(sorted(os.listdir()))
        """
    with Sandbox(python(program), 200, [Path("out"), Path("one.csv"), Path("later")]) as sandbox:
        assert output_of(sandbox) == "['later', 'one.csv', 'other', 'out']\n"
    assert {str(path): text for path, text in regular_files(project).items()} == {
        "out/made/inner/a": b"new",
        "one.csv": b"new",
        "later": b"new",
        "other": b"theirs",
    }
    left = [str(path.relative_to(Path.home())) for path in sorted(Path.home().rglob("*"))]
    assert left == [".cache", ".cache/torch", ".cache/torch/hub", ".cache/torch/hub/weights"]


def test_what_is_moved_out_of_a_writable_folder_is_not_lost(project):
    plant({"inbox/scan": "a", "inbox/batch/inner/scan": "b"})
    Path("inbox/batch/latest").symlink_to("inner/scan")
    before = regular_files(project)
    program = """
        import shutil
        shutil.move("inbox/scan", "done"); shutil.move("inbox/batch", "batch")
        open("done", "a").write("!")
        print(open("done").read(), open("batch/latest").read())
        """
    with Sandbox(python(program), 200, [Path("inbox")]) as sandbox:
        assert [output_of(sandbox), output_of(sandbox)] == ["a! b\n"] * 2
    assert regular_files(project) == before


@pytest.mark.parametrize("writable", [[], [Path(".")]])
def test_a_patch_is_seen_and_only_its_own_file_is_compiled_again(project, writable):
    plant({"a/utils.py": "x = 1", "b/utils.py": "x = 2", "c/utils.py": "x = 3"})
    main = f"""#!{sys.executable}
import os, sys
sys.addaudithook(lambda event, details: event == "compile" and print(os.path.relpath(details[1])))
import a.utils, b.utils, c.utils
print(a.utils.x, os.path.relpath(__file__))
"""
    Path("main.py").write_text(main)
    Path("main.py").chmod(0o755)
    py_compile.compile(
        "a/utils.py", invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH
    )
    py_compile.compile("b/utils.py")
    with Sandbox(["env", "./main.py"], 200, writable) as sandbox:
        assert output_of(sandbox) == "c/utils.py\n1 main.py\n"
        for x in 7, 8:
            version = {
                project / "a/utils.py": b"x = %d" % x,
                project / "main.py": main.encode() + b"print('patched')",
            }
            assert output_of(sandbox, version) == f"a/utils.py\n{x} main.py\npatched\n"
        assert output_of(sandbox).endswith("1 main.py\n")
    assert Path("a/utils.py").read_text() == "x = 1"


@pytest.mark.skipif(not landlock.is_available(), reason="needs Landlock")
def test_the_kernel_denies_what_bypasses_the_overlay():
    plant({"best.pt": "good"})
    program = """
        import ctypes, os
        libc = ctypes.CDLL("libc.so.6")
        print(libc.open(b"best.pt", os.O_WRONLY | os.O_TRUNC), libc.unlink(b"best.pt"))
        """
    assert run_twice(python(program)) == "-1 -1\n"


def test_processes_race_to_copy_the_same_folders():
    plant({f"{number}/inner/{name}": "" for number in range(40) for name in ("log", "data")})
    program = """
        import os
        for _ in range(3):
            os.fork()
        for number in range(40):
            open(f"{number}/inner/data").close()
            with open(f"{number}/inner/log", "a") as log:
                log.write("x")
        while True:
            try:
                os.wait()
            except ChildProcessError:
                break
        """
    with Sandbox(python(program), 200, []) as sandbox:
        run = sandbox.run({}, dict(os.environ))
        assert run.stderr.read_text() == ""
        assert [copy.read_text() for copy in run.written.values()] == ["x" * 8] * 40


def test_one_sandbox_leaves_the_caches_of_another():
    command = ["sh", "-c", "echo x > ~/.cache/torch/hub/weights"]
    with Sandbox(command, 200, []):
        second = Sandbox(command, 200, [])
    with second:
        output_of(second)
    assert (Path.home() / ".cache/torch/hub/weights").exists()


def test_the_overlay_needs_only_libc():
    needed = subprocess.check_output(["ldd", paths.OVERLAY_LIBRARY], text=True)
    assert "libc.so" in needed
    assert "libstdc++" not in needed
