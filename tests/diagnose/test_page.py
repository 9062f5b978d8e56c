"""The page, in headless Chromium."""

import itertools
import os
import re
import signal

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from p2pavg.dht.settings import read_initial_peers
from p2pavg.diagnose import server
from p2pavg.diagnose.diagnosis import Survey
from p2pavg.diagnose.findings import find_all
from p2pavg.diagnose.model import LinkHealth, ObservedLink, Way, from_json
from p2pavg.diagnose.views.page import to_html
from p2pavg.net.access.key import NO_KEY
from p2pavg.net.address import Address
from tests.cli.test_commands import daemon
from tests.diagnose.browser import open_browser
from tests.diagnose.fleet import open_fleet
from tests.diagnose.scenes import MARKUP, peer_named, with_a_week
from tests.diagnose.test_views import SAVED

PATIENCE = 60_000
DESKTOP, PHONE = {"width": 1280, "height": 700}, {"width": 390, "height": 700}
expect.set_options(timeout=PATIENCE)


@pytest.fixture(scope="module")
def browser(program):
    program("chromium")
    with open_browser() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """Fails its test on a console message, an exception or a dialog."""
    complaints = []
    with browser.new_page() as page:
        page.set_default_timeout(PATIENCE)
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda complaint: complaints.append(str(complaint)))
        yield page
    assert complaints == []


def visit(page, diagnosis, directory):
    (saved := directory / "page.html").write_text(to_html(diagnosis), encoding="utf-8")
    page.goto(saved.as_uri())
    return saved.as_uri()


def test_it_needs_no_network_shows_markup_literally_and_gives_details_on_a_click(page, hostile, tmp_path):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    assert [visit(page, hostile, tmp_path)] == requests
    assert f"{MARKUP} keeps losing its connections" in page.locator(".finding").first.inner_text()
    assert MARKUP in page.locator("#timeline .title").inner_text()
    assert page.locator("#timeline g .allreduce").count() == 9
    assert page.locator("#matrix td.flaky").all_inner_texts() == ["\u21bb3"] * 6
    assert page.locator("#details").is_hidden()

    culprit = peer_named(hostile, MARKUP)
    page.locator(f'#graph .blamed[data-peer="{culprit.peer_id}"] .sign').click()
    assert page.locator("#details h2").inner_text() == MARKUP
    for detail in (culprit.peer_id, culprit.addresses[0], "3 resets", f"Prefix '{MARKUP}'"):
        assert detail in page.locator("#details").inner_text()
    assert page.locator("img").count() == 0
    page.keyboard.press("Escape")
    assert page.locator("#details").is_hidden()


def test_a_peer_behind_nat_isnt_called_a_client(page, hostile, tmp_path):
    first, second, *rest = hostile.peers
    peers = [replace(each, addresses=(), dialable=False, listens=each is first) for each in (first, second)]
    visit(page, replace(hostile, peers=(*peers, *rest)), tmp_path)
    assert [page.get_by_role("cell", name=word, exact=True).count() for word in ("behind NAT", "client")] == [1, 1]


def test_it_draws_200_peers_in_two_networks_and_none_at_all(page, hostile, tmp_path):
    digits = itertools.product("abcdefghijk", repeat=3)
    model = peer_named(hostile, "b")
    peers = [replace(model, peer_id="".join(next(digits)).rjust(52, "z"), name=f"n{at}") for at in range(200)]
    networks = tuple(tuple(peer.peer_id for peer in part) for part in (peers[:150], peers[150:]))
    ways = (Way(connected=True), Way(connected=True, rtt=0.01))
    links = [ObservedLink((ids[0], other), LinkHealth.OK, ways) for ids in networks for other in ids[1:]]
    big = replace(hostile, peers=tuple(peers), networks=networks, links=tuple(links))
    visit(page, replace(big, findings=find_all(big)), tmp_path)
    assert page.locator("#graph [data-peer]").count() == 200
    assert page.locator("#graph .frame").count() == 2
    page.locator("#matrix").get_by_text("Show all 200").click()
    page.locator(".overview").click()
    assert page.locator("#details").is_visible()
    page.locator("#filter").fill("n199")
    assert page.locator("#rows tbody tr").count() == 1

    visit(page, replace(hostile, peers=(), networks=(), links=()), tmp_path)
    assert page.locator(".finding").first.is_visible()


def test_the_served_page_follows_the_swarm_and_keeps_its_selection(page, hostile, monkeypatch):
    monkeypatch.setattr(Address, "is_loopback", False)  # so that it has to pass its token on
    shown = [hostile]

    async def source(watched):
        return shown[-1]

    with server.serving(Address.of("127.0.0.1", 0), source, 0.5, NO_KEY) as url:
        page.goto(url)
        page.locator("#rows").get_by_text("b", exact=True).dispatch_event("click")
        shown.append(replace(hostile, findings=()))
        expect(page.locator("h1")).to_contain_text("Healthy", timeout=PATIENCE)
        assert page.locator("#details h2").inner_text() == "b"
        page.goto("about:blank")


def test_it_opens_a_file_of_0_1_0_and_a_run_of_200_trainers_with_a_week_of_history(page, hostile_run, tmp_path):
    visit(page, from_json(SAVED.read_bytes()), tmp_path)
    assert page.locator("#runs").is_hidden()
    assert "round 1" in page.locator("#timeline").inner_text()

    visit(page, with_a_week(hostile_run, 200), tmp_path)
    assert page.locator(".run h2").inner_text() == page.locator(".chart b").nth(1).text_content() == MARKUP
    assert MARKUP[:16] in page.locator("#departed").inner_text()
    assert page.locator("img").count() == 0
    page.get_by_text("Show all 200 trainers").click()
    assert page.locator(".run tbody tr").count() == 200
    points = "[...plots.values()].map((plot) => plot.data[0].length)"
    assert page.evaluate(points) == [1008] * 4
    page.get_by_role("button", name="Hour").click()
    assert page.evaluate(points) == [7] * 4


def finding(page, kind):
    return page.locator(f'.finding[data-kind="{kind}"]')


def await_refresh(page):
    expect(stamp := page.locator(".stamp")).not_to_have_text(stamp.inner_text())


def check_every_look(page, directory, name):
    """Nothing is wider than a phone, and both schemes are drawn. The screenshots are for people."""
    backgrounds = set()
    for size, scheme in ((PHONE, "dark"), (DESKTOP, "light")):
        page.set_viewport_size(size)
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        if os.environ.get("P2PAVG_SCREENSHOTS"):
            page.screenshot(path=directory / f"{name}-{scheme}.png", full_page=name != "stale")
    assert len(backgrounds) == 2


def check_that_a_refresh_disturbs_nothing(page):
    page.set_viewport_size(PHONE)
    page.get_by_role("button", name="Day").focus()
    page.evaluate("""() => {
        getSelection().selectAllChildren(document.querySelector('.figures [data-key="samples"] b'));
        document.querySelector(".run .scroll").scrollLeft = 120;
        scrollTo(0, 200);
    }""")
    held = """[String(getSelection()), document.activeElement.textContent,
        document.querySelector(".run .scroll").scrollLeft, scrollY]"""
    before, epoch = page.evaluate(held), page.locator('.figures [data-key="epoch"] b')
    assert before[0].isdigit() or "," in before[0]
    assert before[1:] == ["Day", 120, 200]
    expect(epoch).not_to_have_text(epoch.inner_text())
    assert page.evaluate(held) == before
    page.evaluate("getSelection().empty()")
    page.set_viewport_size(DESKTOP)


def check_the_keyboard(page):
    """From the range buttons, over the charts, to a trainer's details and back."""
    page.get_by_role("button", name="Day").focus()
    for key in ("Enter", "Tab", "Tab", "ArrowLeft"):
        page.keyboard.press(key)
    expect(page.get_by_role("button", name="Day")).to_have_attribute("aria-pressed", "true")
    expect(page.locator(".where")).to_contain_text(re.compile(r"\d:\d\d"))
    for key in ["Tab"] * page.locator(".chart").count() + ["Enter"]:
        page.keyboard.press(key)
    expect(page.locator("#details h2")).to_have_text("a")
    await_refresh(page)
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.textContent") == "Close"
    page.keyboard.press("Escape")
    assert page.evaluate("document.activeElement.title") == "a"


def check_the_epoch_against_the_log(page, fleet):
    """All trainers must hang."""
    expect(page.locator(".state")).to_have_text("stalled")
    logged = fleet.logged_epoch("a")
    expect(page.locator('.figures [data-key="epoch"] b')).to_have_text(str(logged))
    assert re.search(rf"(epoch|to) {logged}\b", page.locator("#timeline .lanes").text_content())
    return logged


def check_a_frozen_seed(page, seed, url, directory):
    page.clock.install()
    page.goto(url)
    page.locator("#rows button").first.click()
    seed.send_signal(signal.SIGSTOP)
    try:
        page.clock.run_for(10_000)  # to its next refresh, and past its patience with that
        expect(page.locator("h1")).to_contain_text("Stale")
        assert "live" not in page.locator("#summary").inner_text()
        for size in (PHONE, DESKTOP):
            page.set_viewport_size(size)
            assert page.evaluate("document.elementFromPoint(innerWidth - 30, innerHeight - 15).id") == "stale"
        assert page.locator("#details").is_visible()
        check_every_look(page, directory, "stale")
    finally:
        seed.send_signal(signal.SIGCONT)
    expect(page.locator("#stale")).to_be_hidden()


@pytest.mark.timeout(300)
def test_a_real_run_through_all_its_troubles(page, tmp_path, monkeypatch):
    """One story, since every swarm costs seconds. The simulator's scenarios hold the real thresholds."""
    monkeypatch.setattr("p2pavg.diagnose.runs.QUIET_SECONDS", 1.5)
    monkeypatch.setattr("p2pavg.diagnose.runs.PAUSE_MARGIN", 0)
    with daemon("--http", "0", "--name", "seed") as (seed, address, lines), open_fleet(address, tmp_path) as fleet:
        fleet.start(*"abc")
        survey = Survey(read_initial_peers(address)[0], timeout=30)
        with server.serving(Address.of("127.0.0.1", 0), server.crawling(survey), 1.0, NO_KEY) as url:
            page.goto(url)
            expect(page.locator(".run meter")).to_have_count(3)
            expect(page.locator(".chart b")).to_have_text(["loss", MARKUP, "samples a second", "peers"])
            check_that_a_refresh_disturbs_nothing(page)
            check_the_keyboard(page)

            fleet.order("nan", "b")
            expect(finding(page, "updates_dropped")).to_contain_text("the updates of b in each")
            fleet.order("hang", "c")
            expect(finding(page, "stopped_trainer").filter(has_text="c has stopped")).to_be_visible()
            expect(finding(page, "waiting")).to_contain_text("a and b have stepped")
            check_every_look(page, tmp_path, "troubled")

            fleet.order("hang", "a", "b")
            fleet.kill("c")
            saved = check_the_epoch_against_the_log(page, fleet)
            expect(finding(page, "run_stalled")).to_be_visible()
            page.reload()
            expect(page.locator("#departed tbody tr")).to_contain_text(
                re.compile(r"^c.* ago.*run, epoch \d+.*(gone|killed)")
            )

            fleet.kill("a", "b")
            expect(page.locator(".state")).to_have_text("gone")
            expect(finding(page, "run_gone")).to_contain_text(re.compile(r"lost its last trainer .* ago"))
            check_every_look(page, tmp_path, "gone")

            fleet.start("a")  # from its checkpoint, for two epochs
            expect(page.locator('.figures [data-key="epoch"] b')).to_have_text(str(saved + 2))
            assert check_the_epoch_against_the_log(page, fleet) == saved + 2

            check_a_frozen_seed(page, seed, lines[-1].split()[-1], tmp_path)
            page.goto(url)
            seed.kill()
            expect(finding(page, "dead_initial_peer")).to_be_visible()
            expect(page.locator(".run tbody tr")).to_have_count(1)
            page.goto("about:blank")
