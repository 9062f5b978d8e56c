"""The page, in headless Chromium."""

import functools
import itertools
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from p2pavg import cli
from p2pavg.dht.settings import read_initial_peers
from p2pavg.diagnose import server
from p2pavg.diagnose.diagnosis import Survey
from p2pavg.diagnose.findings import find_all
from p2pavg.diagnose.model import LinkHealth, ObservedLink, Way, from_json, to_json
from p2pavg.diagnose.views.page import to_html
from p2pavg.net.access.key import NO_KEY
from p2pavg.net.address import Address
from tests.cli.test_commands import daemon
from tests.diagnose.browser import open_browser
from tests.diagnose.fleet import open_fleet
from tests.diagnose.night import BATCHES
from tests.diagnose.scenes import MARKUP, SHELL, peer_named, with_a_week
from tests.diagnose.test_views import SAVED

PATIENCE = 60_000
DESKTOP, PHONE = {"width": 1280, "height": 700}, {"width": 390, "height": 700}
CHARTS = ["samples a second", "seconds a step, without waits", "trainers"]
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
    with browser.new_page(has_touch=True) as page:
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
    assert page.locator(".trainers tbody tr").count() == 200
    points = "[...plots.values()].map((plot) => plot.data[0].length)"
    assert page.evaluate(points) == [1008] * 5
    page.get_by_role("button", name="Hour").click()
    assert page.evaluate(points) == [7] * 5


def cells(page, section, header):
    """By the first cell of their rows."""
    rows = page.locator(f"{section} tbody tr").all()
    names = [row.locator("td").first.inner_text().lstrip("\u25b2\u2716 ") for row in rows]
    return {name: row.locator(f'[data-header="{header}"]').inner_text() for name, row in zip(names, rows, strict=True)}


def point_at(page, chart, time):
    """The chart's plot, and the position of a time of day in it."""
    plot = page.locator(f'.chart[data-key="{chart}"] .plot')
    x = plot.evaluate("(holder, time) => plots.get(holder).valToPos(time, 'x')", time)
    return plot.locator(".u-over"), {"x": x, "y": 40}


def parsed_command(page):
    """As a shell splits it."""
    script = f"p2pavg() {{ printf '%s\\n' \"$@\"; }}; {page.locator('.command').inner_text()}"
    arguments = cli.parse(subprocess.check_output(["sh", "-c", script], text=True).splitlines())
    return arguments.command, arguments.run_id, arguments.epoch, arguments.generation


def test_the_morning_after_it_says_what_happened_and_who_did_the_work(page, night, tmp_path):
    visit(page, from_json(to_json(night.morning)), tmp_path)
    page.locator(".events").get_by_text("Show all").click()
    events = [name.split(" for ")[0] for name in cells(page, ".events", "Why") if "joined" not in name]
    assert events == [
        *("ben was lost", "oslo was clipped", "A rollback", "A spike"),
        *("tokyo was dropped", "ana hung", "lima was slow"),
    ]
    updates = cells(page, ".trainers", "Update")
    assert (updates.pop("oslo").startswith("clipped to "), set(updates.values())) == (True, {"in full"})
    assert all(-1 <= float(each) <= 1 for each in cells(page, ".trainers", "Agreement").values())
    assert cells(page, ".trainers", "Share of the last epoch")["paris"].endswith("%")
    (run,) = night.morning.runs
    assert cells(page, ".ledger", "Samples") == {each.name: f"{each.samples:,}" for each in run.ledger}
    assert {each.name for each in run.ledger} == set(BATCHES)
    page.locator(".snapshots").get_by_text("Show all").click()
    target = night.rolled_back.target.epoch
    assert f"epoch {target}, rolled back to" in cells(page, ".snapshots", "Saved")
    assert f"generation 1 at epoch {target}" in page.locator(".rollback").inner_text()
    check_every_look(page, tmp_path, "morning")


def test_a_trainer_that_has_come_back_is_listed_beside_its_loss(page, night, tmp_path):
    (history,) = night.morning.history
    came = [replace(history.changes[-1], time=history.times[-1], name=name, joined=True) for name in ("ben", "eve")]
    visit(page, replace(night.morning, history=(replace(history, changes=(*history.changes, *came)),)), tmp_path)
    assert list(cells(page, ".events", "Why"))[:2] == ["ben came back", "ben was lost"]


def test_each_trainer_has_its_line_and_an_event_leads_to_its_time_and_its_trainer(page, night, tmp_path):
    visit(page, night.morning, tmp_path)
    assert page.locator(".keys button").all_inner_texts() == sorted(BATCHES)
    canvas, pictures = page.locator('.chart[data-key="speed"] canvas'), set()
    for key in page.locator(".keys button").all():
        key.click()
        pictures.add(canvas.evaluate("(canvas) => canvas.toDataURL()"))
    assert len(pictures) == len(BATCHES)

    page.locator(".events").get_by_text("Show all").click()
    page.get_by_role("button", name="lima was slow").click()
    expect(page.locator('.keys [aria-pressed="true"]')).to_have_text("lima")
    assert page.locator('.ranges [aria-pressed="true"]').count() == 0
    plot, position = point_at(page, "step", night.slow + 90)
    plot.hover(position=position)
    expect(page.locator("#tip")).to_contain_text("lima was slow")
    (name, slow), *others = (each.split() for each in page.locator("#tip .reading").all_inner_texts())
    assert (name, [round(float(slow) / float(seconds)) for _, seconds in others]) == ("lima", [5] * 5)

    page.get_by_role("button", name="All", exact=True).click()
    (plot, start), (_, end) = (point_at(page, "metric loss", night.hung + seconds) for seconds in (0, 50))
    plot.drag_to(plot, source_position=start, target_position=end)
    times = page.evaluate("[...plots.values()][1].data[0]")
    assert (times[0], times[-1]) == pytest.approx((night.hung, night.hung + 50), abs=11)
    assert page.locator(".back").count() == 0


def test_a_spike_leads_to_the_snapshot_before_it_and_to_a_command_that_a_shell_reads_aright(page, night, tmp_path):
    target = night.rolled_back.target.epoch
    visit(page, night.spiked, tmp_path)
    page.get_by_role("button", name="Go back to before it").click()
    assert parsed_command(page) == ("rollback", SHELL, target, None)
    assert page.locator(".command *, .run h2 *").count() == 0

    (history,) = night.morning.history
    peak = max(zip((each or 0 for each in history.metrics["loss"]), history.times, strict=True))[1]
    unmarked = replace(night.morning, history=(replace(history, marks=()),))
    for diagnosis in (night.morning, unmarked):
        visit(page, diagnosis, tmp_path)
        plot, position = point_at(page, "metric loss", peak)
        plot.click(position=position)
        assert parsed_command(page) == ("rollback", SHELL, target, 0)
    plot, position = point_at(page, "metric loss", history.times[0] + 2)
    plot.click(position=position)
    expect(page.locator(".back")).to_contain_text("No seed that answers has a snapshot from before")
    assert page.locator(".command").count() == 0


def test_a_phone_hides_no_cell_and_every_tooltip_is_on_its_screen(page, night, tmp_path):
    page.set_viewport_size(PHONE)
    visit(page, night.morning, tmp_path)
    hidden = """(cells) => cells.filter((cell) => {
        const box = cell.getBoundingClientRect();
        return cell.textContent && !(box.width > 0 && box.left >= 0 && box.right <= innerWidth);
    }).map((cell) => cell.textContent)"""
    for section, header in ((".trainers", "Share of the last epoch"), (".trainers", "loss"), ("#departed", "Why")):
        assert all(cells(page, section, header).values())
    assert page.locator("main .list td").evaluate_all(hidden) == []
    tip = page.locator("#tip")
    for plot, block in zip(page.locator(".u-over").all(), ("start", "end") * 2, strict=True):
        plot.evaluate(
            "(it, block) => { it.scrollIntoView({ block }); return new Promise(requestAnimationFrame); }", block
        )
        for x in (1, plot.bounding_box()["width"] - 1):
            plot.tap(position={"x": x, "y": 40})
            expect(tip).to_be_visible()
            box = tip.bounding_box()
            assert 0 <= box["x"] <= PHONE["width"] - box["width"]
            assert 0 <= box["y"] <= PHONE["height"] - box["height"]
            assert re.search(r"epoch \d+\s+\w", tip.inner_text())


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
        document.querySelector("#timeline .scroll").scrollLeft = 120;
        scrollTo(0, 200);
    }""")
    held = """[String(getSelection()), document.activeElement.textContent,
        document.querySelector("#timeline .scroll").scrollLeft, scrollY]"""
    before, epoch = page.evaluate(held), page.locator('.figures [data-key="epoch"] b')
    assert before[0].isdigit() or "," in before[0]
    assert before[1:] == ["Day", 120, 200]
    expect(epoch).not_to_have_text(epoch.inner_text())
    assert page.evaluate(held) == before
    page.evaluate("getSelection().empty()")
    page.set_viewport_size(DESKTOP)


def check_the_keyboard(page):
    """From the range buttons, over the charts to a trainer's lines. And to its details and back."""
    page.get_by_role("button", name="Day").focus()
    for key in ("Enter", "Tab", "Tab", "ArrowLeft"):
        page.keyboard.press(key)
    expect(page.get_by_role("button", name="Day")).to_have_attribute("aria-pressed", "true")
    expect(page.locator("#tip")).to_contain_text(re.compile(r"\d:\d\d"))
    for key in ["Tab"] * page.locator(".chart").count() + ["Enter"]:
        page.keyboard.press(key)
    expect(page.locator('.keys [aria-pressed="true"]')).to_have_text("a")
    page.locator(".trainers button").first.focus()
    page.keyboard.press("Enter")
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


def check_a_saved_page_and_its_command(page, address, directory):
    """As an organiser would, from a shell."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": directory, "env": {**os.environ, "PATH": path, "P2PAVG_INITIAL_PEERS": address}}
    shell = functools.partial(subprocess.run, shell=True, capture_output=True, text=True, **options)
    assert shell("p2pavg diagnose --timeout 30 --html saved.html").stderr == ""
    page.goto((directory / "saved.html").as_uri())
    expect(page.locator(".events")).to_contain_text("c was lost")
    row = page.locator(".snapshots tbody tr").last
    row.get_by_role("button").click()
    done = shell(page.locator(".command").inner_text() + " --timeout 30")
    assert f"back to the snapshot of {row.locator('td').first.inner_text()}," in done.stdout, done.stderr


@pytest.mark.timeout(300)
def test_a_real_run_through_all_its_troubles(page, tmp_path, monkeypatch):
    """One story, since every swarm costs seconds. The simulator's scenarios hold the real thresholds."""
    monkeypatch.setattr("p2pavg.diagnose.trainers.QUIET_SECONDS", 1.5)
    monkeypatch.setattr("p2pavg.diagnose.trainers.PAUSE_MARGIN", 0)
    options = ("--http", "0", "--name", "seed", "--data-dir", tmp_path / "seed")
    with daemon(*options) as (seed, address, lines), open_fleet(address, tmp_path) as fleet:
        fleet.start(*"abc")
        survey = Survey(read_initial_peers(address)[0], timeout=30)
        with server.serving(Address.of("127.0.0.1", 0), server.crawling(survey), 1.0, NO_KEY) as url:
            page.goto(url)
            expect(page.locator(".trainers meter")).to_have_count(3)
            expect(page.locator(".chart b")).to_have_text(["loss", MARKUP, *CHARTS])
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

            page.goto(lines[-1].split()[-1])  # the seed's own, which lists losses of one crawl as one event
            expect(page.locator(".events")).to_contain_text("c was lost")
            page.goto(url)

            fleet.kill("a", "b")
            expect(page.locator(".state")).to_have_text("gone")
            expect(finding(page, "run_gone")).to_contain_text(re.compile(r"lost its last trainer .* ago"))
            check_every_look(page, tmp_path, "gone")

            fleet.start("a")  # from its checkpoint, for two epochs
            expect(page.locator('.figures [data-key="epoch"] b')).to_have_text(str(saved + 2))
            assert check_the_epoch_against_the_log(page, fleet) == saved + 2

            check_a_frozen_seed(page, seed, lines[-1].split()[-1], tmp_path)
            check_a_saved_page_and_its_command(page, address, tmp_path)
            page.goto(url)
            expect(page.locator(".rollback")).to_contain_text("began generation 1")
            seed.kill()
            expect(finding(page, "dead_initial_peer")).to_be_visible()
            expect(page.locator(".trainers tbody tr")).to_have_count(1)
            page.goto("about:blank")
