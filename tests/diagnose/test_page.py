"""The page, in headless Chromium."""

import itertools

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from p2pavg.diagnose import server
from p2pavg.diagnose.findings import find_all
from p2pavg.diagnose.model import Health, Link, Way
from p2pavg.diagnose.views.page import to_html
from p2pavg.net.address import Address
from tests.diagnose.browser import open_browser
from tests.diagnose.scenes import MARKUP, peer_named

PATIENCE = 60_000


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


def test_it_draws_200_peers_in_two_networks_and_none_at_all(page, hostile, tmp_path):
    digits = itertools.product("abcdefghijk", repeat=3)
    model = peer_named(hostile, "b")
    peers = [replace(model, peer_id="".join(next(digits)).rjust(52, "z"), name=f"n{at}") for at in range(200)]
    networks = tuple(tuple(peer.peer_id for peer in part) for part in (peers[:150], peers[150:]))
    ways = (Way(connected=True), Way(connected=True, rtt=0.01))
    links = [Link((ids[0], other), Health.OK, ways) for ids in networks for other in ids[1:]]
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


def test_the_served_page_follows_the_swarm_and_keeps_its_selection(page, hostile):
    shown = [hostile]

    async def source():
        return shown[-1]

    with server.serving(Address.of("127.0.0.1", 0), source, 0.5) as url:
        page.goto(url)
        page.locator("#rows").get_by_text("b", exact=True).dispatch_event("click")
        shown.append(replace(hostile, findings=()))
        expect(page.locator("h1")).to_contain_text("Healthy", timeout=PATIENCE)
        assert page.locator("#details h2").inner_text() == "b"
        page.goto("about:blank")
