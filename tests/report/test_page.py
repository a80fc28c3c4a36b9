import pytest

from nbxtune.model.events import Outcome
from tests.built import HOSTILE, entry, raced, run_of, store_of, without_winner
from tests.report.browser import CHROMIUM, Browser

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")

KEYS = 2000
SHOWN = "[...document.querySelectorAll('#kernel-1 .rows > :not([hidden]) summary')]"


@pytest.fixture
def browser(tmp_path):
    browser = Browser(tmp_path / "profile")
    yield browser
    browser.close()


def test_the_page_of_a_large_run_works_in_a_browser(project, browser):
    entries = [entry(n, time_us=1 + n * 7 % KEYS) for n in range(KEYS)]
    hostile = entry(HOSTILE, kernel=f"c/{HOSTILE}", config={HOSTILE: HOSTILE}, where=(HOSTILE,))
    events = [
        *map(raced, entries),
        raced(hostile, excluded_for=HOSTILE),
        without_winner(entry(kernel="c/lost").key, Outcome.FAILED, "all 4 configs were refused."),
    ]
    store_of(project.store, *entries[:200], entry(200, config={"BLOCK": 1}), hostile)
    project.invoke("report", run_of(project.folder / "runs", events, project.store), "--out", "page.html")
    page = project.folder / "page.html"
    assert page.stat().st_size < 3_000_000 and str(project.folder) not in page.read_text()

    browser.open(page)
    assert "1 of 2,002 keys failed" in browser.value("document.querySelector('h1').innerText")
    assert 0 < browser.cpu_seconds() < 15
    assert "all 4 configs were refused" in browser.value("document.querySelector('#attention').innerText")
    assert browser.value("document.querySelectorAll('#kernel-1 circle').length") == 2 * KEYS
    assert browser.value("document.querySelector('#kernel-1 .spread .range').getBBox().height") > 100
    assert browser.value("document.querySelectorAll('#kernel-1 .exclusions li').length") == KEYS
    assert browser.value("document.querySelector('#kernel-1 caption').textContent") == "BLOCK"
    assert browser.value("document.documentElement.scrollWidth <= innerWidth")

    browser.click("#kernel-1 .speedups svg")
    opened = browser.value("document.querySelector('.rows > [open]').textContent")
    assert browser.value("document.querySelector('#tip').textContent").partition("\n")[0] in opened
    assert "the store does not hold this winner" in opened

    for _ in range(2):
        browser.click("#kernel-1 .titles button:nth-child(3)")
    assert browser.value(f"{SHOWN}[0].children[2].textContent") == "2.00 ms"

    browser.click("#kernel-1 input")
    browser.ask("Input.insertText", text="n=19")
    assert browser.value(f"{SHOWN}.map((row) => row.firstChild.textContent)") == ["fp16 n=19"]
    browser.click("#kernel-1 .rows > :not([hidden]) summary")
    proof = browser.value(f"{SHOWN}[0].nextElementSibling.innerText")
    assert "certified: deviation 0.0001 from its reference, tolerance 0.004; 24 launches" in proof
    other_winner = "[...document.querySelectorAll('.rows > *')].find((r) => r.textContent.includes('n=200 '))"
    assert "certified" not in browser.value(f"{other_winner}.textContent")

    assert browser.value("document.querySelectorAll('img, script').length") == 1
    assert "<img src=x onerror=alert(1)>" in browser.value(
        "document.querySelector('#kernel-2 h2').textContent"
    )
    assert [each["request"]["url"] for each in browser.heard("Network.requestWillBeSent")] == [page.as_uri()]
    assert browser.heard("Runtime.exceptionThrown") == browser.heard("Log.entryAdded") == []
