"""How `devguard fix` compares what two runs have printed and written."""

import gzip
import io
import pickle

import numpy as np
import pytest

from _devguard import _native
from _devguard.fix import outputs
from _devguard.fix.distortion import distorted
from _devguard.fix.sandbox import Execution


def differing(tmp_path, *runs):
    """Each run maps the names of its files to their bytes."""
    executions = []
    for number, files in enumerate(runs):
        (folder := tmp_path / str(number)).mkdir()
        for name, content in ({"stdout": b"", "stderr": b""} | files).items():
            (folder / name).write_bytes(content)
        written = {tmp_path / name: folder / name for name in files if not name.startswith("std")}
        executions.append(Execution(0, folder / "stdout", folder / "stderr", written))
    return [
        pair
        for pair in outputs.pairs(*executions, has_saved=False)
        if len(pair.expected) != len(pair.found)
        or _native.find_mismatch(pair.expected, pair.found, 1)
    ]


@pytest.mark.parametrize(
    ("one", "other", "agree"),
    [
        ("loss 0.4999", "loss 0.5000", True),
        ("loss 0.49", "loss 0.51", False),
        ("lr=1.00e-08", "lr=2.00e-08", False),
        ("100000 right", "100001 right", False),
        ("count 3", "count 3.0", False),
        ("loss 0.5", "loss nan", False),
        ("cat\ndog", "dog\ncat", False),
        ("done", "done\ndone", False),
        ("tensor([1.5]) on cpu", "tensor([1.5],\n       device='cuda:0') on cuda:0", True),
        ("10%|#  |\r100%|###|", "50%|## |\r70%|## |\r100%|###|", True),
    ],
)
def test_printed_text_may_differ_by_rounding_and_devices_alone(tmp_path, one, other, agree):
    assert (not differing(tmp_path, {"stdout": one.encode()}, {"stdout": other.encode()})) == agree


def test_a_timing_does_not_hide_the_number_beside_it(tmp_path):
    one, other = {"log.csv": b"1,0.50,12.1s\n"}, {"log.csv": b"1,0.90,13.7s\n"}
    assert [pair.part[1] for pair in differing(tmp_path, one, other)] == [1, 2]


def test_logged_numbers_count_but_warnings_do_not(tmp_path):
    one = {"stderr": b"a.py:3: UserWarning: slow\na.py:9: Note\nscore 3.0\n"}
    (pair,) = differing(tmp_path, one, {"stderr": b"a.py:10: Note\nscore 0.0\n"})
    assert pair.rows[0] == 3


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed, np.savetxt])
@pytest.mark.parametrize(("last", "agree"), [(1.00001, True), (0, False)])
def test_every_element_of_a_saved_array_counts(tmp_path, save, last, agree):
    runs = []
    for value in 1, last:
        save(file := io.BytesIO(), np.append(np.ones(9999), value))
        runs.append({"scores": file.getvalue()})
    assert (not differing(tmp_path, *runs)) == agree


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_timing_in_a_pickle_does_not_hide_its_array(tmp_path, pack):
    one, other = (
        {"results": pack(pickle.dumps({"counts": np.full(4, count), "seconds": seconds}))}
        for count, seconds in [(3, 1.5), (0, 2.5)]
    )
    assert len({pair.part for pair in differing(tmp_path, one, other)}) == 2


def test_a_file_with_the_time_in_its_name_meets_its_twin(tmp_path):
    (pair,) = differing(tmp_path, {"log-1200.txt": b"3"}, {"log-1201.txt": b"4"})
    assert pair.subject.endswith("log-1200.txt")


def test_a_file_that_is_no_longer_written_counts(tmp_path):
    (pair,) = differing(tmp_path, {"best.bin": b"\0"}, {})
    assert pair.subject == outputs.WRITTEN


def test_only_the_added_call_is_distorted():
    before = "a.get()\nprint('é', f(a))\n"
    after = before.replace("f(a)", "f(a.get())")
    assert distorted(before.encode(), after.encode(), {2}).decode() == after.replace(
        "f(a.get())", "f((a.get() * 2 + 1))"
    )
