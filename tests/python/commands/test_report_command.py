import json
import re

import pytest

from support import COMMAND, ROOT, launch, read_report

RECORDED = ROOT / "tests/python/data/report.json"
HOSTILE = "</pre><script>document.title='run'</script><img src=x>\x1b[2J"
SITE = {"file": "/srv/model.py", "line": 16, "function": "forward"}
# The least that schema 1 promises.
PLAIN = {
    "schema": 1,
    "findings": [
        {"rule": "host-read", "severity": "error", "action": "migrated", "site": SITE}
        | {"origin": None, "message": "Café.", "hint": "x.cpu()", "count": 3, "bytes": 96}
    ],
    "transfers": [
        {"site": SITE, "kind": "d2h", "count": 3, "bytes": 96}
        | {"blocked_seconds": 0.5, "gpu_seconds": None}
    ],
}
TEXT = json.dumps(PLAIN, indent=1, ensure_ascii=False)


def report(folder, *words):
    return launch([*COMMAND, "report", *words], folder)


def test_reports_are_merged_and_shown(tmp_path):
    (tmp_path / "a.json").write_text(TEXT)
    (tmp_path / "b.json").write_text(TEXT.replace("\n", "\r\n"), "utf-8-sig")
    (tmp_path / "c.json").write_text(TEXT, "utf-16")
    run = report(tmp_path, "a.json", "b.json", "c.json", "./a.json", "--json", "all.json")
    assert (run.returncode, run.stderr) == (0, "")
    assert re.search(r"model.py:16 +9 d2h +288 B +0 +1.50 s", run.stdout)
    assert "Café.\n  Fix:  x.cpu()" in run.stdout
    merged = read_report(tmp_path / "all.json")
    assert (merged["findings"][0]["count"], merged["transfers"][0]["gpu_seconds"]) == (9, None)


def assert_contains(new, old):
    """Later releases may add fields."""
    if isinstance(old, dict):
        for key in old:
            assert_contains(new[key], old[key])
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_contains(*pair)
    else:
        assert new == old


def test_a_saved_report_comes_back_whole(tmp_path):
    assert report(tmp_path, RECORDED, "--json", "again.json").returncode == 0
    assert_contains(read_report(tmp_path / "again.json"), read_report(RECORDED))


BAD = {
    "truncated": TEXT[:100],
    "empty": "",
    "not a devguard report": '{"traceEvents": []}',
    "is not a devguard report": "[" * 100_000,
    "Upgrade": TEXT.replace('"schema": 1', '"schema": 2'),
    "damaged": TEXT.replace('"count": 3', '"count": "3"'),
    "unknown": TEXT.replace("host-read", "other"),
}


def test_each_bad_file_is_named_with_its_reason_and_the_rest_are_merged(tmp_path):
    for number, text in enumerate([*BAD.values(), TEXT]):
        (tmp_path / str(number)).write_text(text)
    with (tmp_path / "huge").open("w") as file:
        file.truncate(10**9)
    run = report(tmp_path, *map(str, range(len(BAD) + 1)), "huge", "absent")
    reasons = [*BAD, "over the limit", "No such file"]
    assert all(
        reason in line for reason, line in zip(reasons, run.stderr.splitlines(), strict=True)
    )
    assert (run.returncode, "1 finding" in run.stdout) == (1, True)


def test_an_input_is_never_overwritten(tmp_path):
    (tmp_path / "a.json").write_text(TEXT)
    assert report(tmp_path, "a.json", "--html", "a.json").returncode == 2
    assert (tmp_path / "a.json").read_text() == TEXT


def test_users_text_stays_text_in_the_terminal_and_on_the_page(tmp_path):
    content = read_report(RECORDED)
    content["findings"][0]["message"] = HOSTILE
    (tmp_path / "a.json").write_text(json.dumps(content))
    run = report(tmp_path, "a.json", "--html", "page.html")
    assert ("<img" in run.stdout, "\x1b" in run.stdout) == (True, False)
    page = (tmp_path / "page.html").read_text()
    assert ("&lt;img" in page, "<img" in page) == (True, False)


def sarif_of(findings, folder, **variables):
    rows = [PLAIN["findings"][0] | finding for finding in findings]
    (folder / "a.json").write_text(json.dumps(PLAIN | {"findings": rows}))
    variables = {"GITHUB_WORKSPACE": None} | variables
    run = launch([*COMMAND, "report", "a.json", "--sarif", "a.sarif"], folder, **variables)
    assert run.returncode == 0, run.stderr
    return read_report(folder / "a.sarif")["runs"][0]


def test_sarif_describes_each_rule_as_github_requires(tmp_path):
    names = re.findall(r'ROW\(k\w+, "(.*?)"', (ROOT / "guard/base/rule_table.h").read_text())
    rules = sarif_of([{"rule": name} for name in names], tmp_path)["tool"]["driver"]["rules"]
    assert sorted(rule["id"] for rule in rules) == sorted(names) != []
    for field in ("shortDescription", "fullDescription", "help"):
        assert all(0 < len(rule[field]["text"]) <= 1024 for rule in rules)


@pytest.mark.parametrize("root", ["clone", "worktree", "archive", "none"])
def test_sarif_paths_start_at_the_repository(tmp_path, root):
    repository = tmp_path / "repository"
    (folder := repository / "jobs").mkdir(parents=True)
    (folder / "near.py").touch()
    (tmp_path / "link").symlink_to(repository)
    if root in ("clone", "worktree"):
        (repository / ".git").mkdir() if root == "clone" else (repository / ".git").touch()
    files = [folder / "a.py", tmp_path / "link/jobs/b.py", "near.py", "<string>", "/srv/c.py"]
    run = sarif_of(
        [{"site": SITE | {"file": str(file)}} for file in files],
        folder,
        GITHUB_WORKSPACE=repository if root == "archive" else None,
    )
    places = [result["locations"][0]["physicalLocation"] for result in run["results"]]
    inside = [("" if root == "none" else "jobs/") + name for name in ("a.py", "b.py", "near.py")]
    uris = [place["artifactLocation"]["uri"] for place in places]
    assert uris == [*inside, "%3Cstring%3E", "file:///srv/c.py"]
