"""`devguard fix` leaves the user's files alone. test_sandbox.py has the cases that need no torch."""

from support import fix


def test_each_run_starts_from_the_same_files_and_only_writable_ones_change(program, tmp_path):
    program("""
        import os
        start = torch.load("last.pt") if os.path.exists("last.pt") else 0
        for epoch in range(start, 2):
            (torch.ones(2, requires_grad=True).cuda() * torch.ones(2)).sum().backward()
            torch.save(epoch + 1, "last.pt")
        os.remove("old.txt")
        open("data/runs", "a").write("x")
        """)
    (tmp_path / "old.txt").write_text("three days of training")
    (tmp_path / "data").mkdir()
    run = fix(tmp_path, "--writable", "data", "--writable", "absent", "train.py")
    assert run.returncode == 0, run.stderr
    assert "2 losses" in run.stderr
    assert "Not compared: the files below a writable path" in run.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "old.txt", "train.py"]
    assert len((tmp_path / "data/runs").read_text()) > 1
