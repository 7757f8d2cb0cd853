"""What a reader of the page sees and can do."""

import pytest

from browser import CHROMIUM, Browser
from sample_report import LINES, loaded, sample
from support import ROOT, read_report

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")

HOSTILE = "\"'></pre></title></style><script>window.ran=1</script><img src=x onerror=ran=1>{{7*7}}"
LOOP = ".part:has(tbody + tbody)"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def content(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return sample(tmp_path)


@pytest.fixture
def show(browser, tmp_path):
    def show(content, **how):
        (tmp_path / "page.html").write_text(loaded(content).to_html(), "utf-8")
        browser.open(tmp_path / "page.html", **how)
        return browser

    return show


def test_one_card_for_each_cause_and_small_advice_is_folded(show, content):
    page = show(content)
    assert f"devguard: {page.texts('#causes')[0]}\n" in str(loaded(content))
    assert page.texts("article .badge") == ["✖︎ Fault", "○ Advice", "○ Advice"]
    fault, advice, hintless = page.texts("article")
    assert "It also fails at train.py:10." in fault
    assert "Migrated 200 times." in fault
    assert ("12.00 ms per step" in advice, "No edit is offered" in hintless) == (True, True)
    assert page.texts("#cause1 ins, #cause1 del") == ['labels = labels.to("cuda")']
    assert page.texts("#cause2 del") == ["total += loss.item()", "print(total)"]
    assert page.texts("#cause2 ins") == ["total += loss.detach()", "print(float(total))"]
    assert ("Safe edit" in fault, "Safe edit" in advice) == (True, False)
    assert advice.count("Check the results") == 2
    page.click("#file1-8 a")
    assert page.texts("article:target h3") == ["built-on-host at train.py:8 in train"]


def test_the_source_has_each_lines_cost_and_set_up_stands_apart(show, content):
    page = show(content)
    assert page.each(".listing code", "e.textContent") == LINES[:-1]
    assert page.texts("#file1-13 td")[:4] == ["1.20 s", "12.00 ms", "1", "13"]
    assert page.texts("#file1-4 td")[:2] == ["300.00 ms", "set-up"]
    assert page.texts(".part summary") == ["In the loop 4 lines", "Set-up 1 line"]
    assert page.texts(".tiles > div")[2:] == [
        "In the loop 24.10 ms lost per step 4 copies, 4 syncs per step 24.1% of the run",
        "Set-up 300.00 ms lost 60 copies, 0 syncs 3.0% of the run",
    ]
    page.click("#cause2 h3 a")
    assert page.texts("tr:target .number") == ["13"]
    content["findings"][2]["site"] = content["transfers"][0]["site"]
    assert "per step" not in show(content).texts("#cause2")[0]
    assert "per step" not in show(content | {"steps": 0}).texts("body")[0]


def test_tables_sort_by_value_and_library_lines_stay_with_their_line(show, content):
    content["transfers"][1]["lost_seconds"] = None
    page = show(content)

    def order(column=None):
        if column:
            page.click(f"{LOOP} th:nth-child({column}) button")
        return [int(text.split(":")[1]) for text in page.texts(f"{LOOP} td a")]

    assert order() == [13, 9, 12, 8]
    assert order(5) == [9, 8, 13, 12]  # 2.0 GB, 1.6 MB, 400 B, 0 B
    assert order(5) == [12, 13, 8, 9]
    assert page.texts("th[aria-sort=ascending]") == ["bytes"]
    assert page.texts(f"{LOOP} tbody:first-of-type .inside .text") == [
        "in torch/optim/adam.py:7 step",
        "in torch/optim/adam.py:9 step",
    ]
    assert order(1) == [8, 9, 12, 13]
    assert (order(2), order(2)) == ([13, 9, 12, 8], [12, 9, 13, 8])


def test_users_text_stays_text_and_nothing_is_fetched(show, content, tmp_path):
    folder = tmp_path / HOSTILE.replace("/", "")
    folder.mkdir()
    content = sample(folder)
    with (folder / "train.py").open("a") as script:
        script.write(f"# {HOSTILE}\n")
    site = {"file": HOSTILE, "line": 1, "function": HOSTILE}
    content["findings"][0]["edits"][0]["text"] = f"{HOSTILE}\n"
    content["findings"] += [
        {"rule": "host-read", "action": "raised", "site": site, "witnesses": [{"process": HOSTILE}]}
        | dict.fromkeys(["source", "message", "hint", "outcome"], HOSTILE)
    ]
    content["transfers"][3]["inside"][0]["site"] = site
    content["processes"] = [{"host": HOSTILE, "worker": HOSTILE}] * 2
    content["unavailable"] = [{"part": HOSTILE, "reason": HOSTILE}]
    span = {"lane": "idle", "seconds": 1, "place": HOSTILE}
    content["timeline"] = {"file": HOSTILE, "picture": [span]}
    page = show(content)
    for part in "h3", "pre", "ins", ".notice", ".comment", ".inside", "td.text", "rect":
        assert any(HOSTILE in text for text in page.each(part, "e.textContent")), part
    assert page.each("script, img, [onerror]", "e.localName") == ["script"]
    assert page.evaluate("[typeof ran, document.title]") == ["undefined", "devguard report"]
    requests = [event["request"]["url"] for event in page.events("Network.requestWillBeSent")]
    assert requests == [(tmp_path / "page.html").as_uri()]
    assert page.events("Log.entryAdded") == page.events("Runtime.exceptionThrown") == []
    # Even a script that did get into the page would not run.
    page.evaluate("s = document.createElement('script'); s.text = 'ran=1'; document.body.append(s)")
    assert page.evaluate("typeof ran") == "undefined"


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_follows_the_system_theme_until_the_reader_chooses(show, content, scheme):
    def is_dark():
        (colour,) = page.each("body", "getComputedStyle(e).backgroundColor")
        return int(colour.removeprefix("rgb(").split(",")[0]) < 128

    page = show(content, scheme=scheme)
    assert is_dark() == (scheme == "dark")
    page.click("#theme")
    assert is_dark() != (scheme == "dark")


def test_a_narrow_window_does_not_scroll_sideways(show, content):
    assert show(content, width=360).each("html", "e.scrollWidth - e.clientWidth") == [0]


def test_a_report_of_an_older_release_is_shown_whole(show):
    content = read_report(ROOT / "tests/python/data/report.json")
    page = show(content)
    page.click(".minor summary")
    assert page.texts("ins") == [finding["hint"] for finding in content["findings"]]
    assert page.texts("del") == ["print(y.numpy().shape)", "total += y.sum().item()"]
    first = ["58.70 ms", "553.6 MB", "33 h2d", "33", "0.00 ms", "54.81 ms", "25.80 ms"]
    assert page.texts(".sortable tbody:first-of-type td:not(.text)") == first
    assert len(page.each("rect[class]", "1")) == len(content["timeline"]["picture"])
    assert not any(words in page.texts("body")[0] for words in ("per step", "Set-up", "Safe"))


def test_a_fragment_does_not_restyle_the_notebook(browser, content, tmp_path):
    own = "<h2>a</h2><p class='aside error'><a href=#>b</a><mark>c</mark></p><pre>d</pre><table><tr><td>e</table>"
    styles = []
    for fragment in "", loaded(content)._repr_html_():
        file = tmp_path / f"{len(styles)}.html"
        file.write_text(f"<!doctype html><meta charset=utf-8><main>{own}</main>{fragment}", "utf-8")
        browser.open(file)
        every = "Array.from(s = getComputedStyle(e), name => s.getPropertyValue(name))"
        styles.append(browser.each("main *", every))
    assert styles[0] == styles[1]
    assert len(browser.texts("article")) == 3
    assert browser.each("script, [id], .listing, .devguard a", "e.outerHTML") == []
    selectors = "Array.from(document.styleSheets[0].cssRules, rule => rule.selectorText).join()"
    assert all(
        part.strip().startswith(".devguard") for part in browser.evaluate(selectors).split(",")
    )
