"""What the page says of each trouble, in headless Chromium: six simulated trainers, two of them behind NAT."""

import re

import pytest
import trio

from tests.dht import swarm
from tests.diagnose import test_page
from tests.diagnose.night import BATCHES, Night
from tests.diagnose.scenes import diagnose
from tests.diagnose.test_page import visit
from tests.sim.world import simulate, until

browser, page = test_page.browser, test_page.page


@pytest.fixture(scope="module")
def moments(tmp_path_factory):
    def fail(learner):
        with pytest.raises(ValueError, match="secret"), learner.opt:
            raise ValueError("a secret")

    async def scenario(world):
        night, seen = Night(world, tmp_path_factory.mktemp("seed"), "run", steps=4), {}

        async def look(name):
            seen[name] = await diagnose(world, night.seed.peer, key=swarm.KEY)

        await night.seed.start()
        await night.join(*BATCHES)
        await trio.sleep(20)
        await night.suffer("hung", 14, "ana")
        await trio.sleep(11)
        night.learners["paris"].process.kill()
        await night.learners["oslo"].do(fail, night.learners["oslo"])
        await trio.sleep(3)
        await night.join("paris")
        with night.troubled("slow", "lima"):
            await trio.sleep(10)
            await until(lambda epoch=night.epoch: night.epoch > epoch, 60)
            await trio.sleep(3)
            night.learners["ben"].process.freeze()
            with night.troubled("hung", "ana"):
                await trio.sleep(18)
                await look("troubled")
        for each in night.learners.values():
            each.process.kill()
        await night.seed.restart()
        await look("dead")
        return seen

    return simulate(scenario)


def rows(page, table):
    return {cells[0]: cells[1:] for row in page.locator(f"{table} tbody tr").all() if (cells := texts(row))}


def texts(row):
    return [each.strip() for each in row.locator("th, td").all_inner_texts()]


def test_each_trainer_has_its_own_trouble_and_one_that_is_back_has_none(page, moments, tmp_path):
    visit(page, moments["troubled"], tmp_path)
    doing = {re.sub(r"\W", "", name): cells[0].split()[0] for name, cells in rows(page, ".trainers").items()}
    assert doing == {"paris": "waiting", "tokyo": "waiting", "lima": "slow", "ana": "hung", "ben": "frozen"}
    assert float(page.locator('.figures [data-key="samples a second"] b').inner_text()) < BATCHES["lima"]
    assert {name: cells[-1] for name, cells in rows(page, "#departed").items()} == {"oslo": "it failed with ValueError"}
    assert "error" in page.locator("h1").inner_text()
    assert not re.search("secret|cable", page.content().split('id="data"')[1].split("</script>")[0])


def test_a_run_that_has_died_is_gone_after_its_seed_has_restarted(page, moments, tmp_path):
    visit(page, moments["dead"], tmp_path)
    assert "1 warning" in page.locator("h1").inner_text()
    assert page.locator(".state").inner_text() == "gone"
    assert "The run 'run' is gone: it was last saved" in page.locator("#findings").inner_text()
