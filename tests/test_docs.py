"""The manual against the code: its programs run, its commands parse, and what it points to exists."""

import ast
import concurrent.futures
import functools
import itertools
import logging
import re
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import torch
from markdown_it import MarkdownIt

import p2pavg
from p2pavg import cli
from p2pavg.dht import hivemind_options
from tests.surface import COMMANDS, flags_of
from tests.test_exports import ATTRIBUTES, SIGNATURES

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", "CHANGELOG.md", *sorted(str(page.relative_to(ROOT)) for page in (ROOT / "docs").rglob("*.md"))]
STANDALONE = (
    "README.md",
    "docs/quickstart.md",
    "docs/reference/averaging.md",
)  # each has a whole program, and is given nothing
LOCAL_SEED = "127.0.0.1:7000"
EXCERPT = re.compile(r"# From (examples/\w+\.py)\n")
PEERS = 2


@functools.cache
def tokens(page):
    blocks = MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def fences(page, language):
    return [token.content for token in tokens(page) if token.type == "fence" and token.info == language]


def quoted(page):
    return [token.content for token in tokens(page) if token.type == "code_inline"]


def quoted_words(*pages):
    return {word for page in pages for text in quoted(page) for word in re.findall(r"[\w-]+", text)}


def programs(page):
    return [code for code in fences(page, "python") if not EXCERPT.match(code)]


@pytest.fixture
def seed(monkeypatch):
    """A seed's address, in a process whose first rounds don't wait for more peers, and whose state is put back."""
    for cls, option in [
        (p2pavg.DecentralizedAverager, "min_matchmaking_time"),
        (p2pavg.DiLoCoOptimizer, "matchmaking_time"),
        (p2pavg.Optimizer, "matchmaking_time"),
    ]:
        monkeypatch.setitem(cls.__init__.__kwdefaults__, option, 0.1)
    monkeypatch.setattr(logging.root, "handlers", logging.root.handlers[:])
    level, threads = logging.getLogger("p2pavg").level, torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, tiny operations spend their time waiting for the other threads
    with p2pavg.DHT() as dht, torch.random.fork_rng(devices=[]):
        address = str(dht.get_visible_maddrs()[0])
        monkeypatch.setenv("P2PAVG_INITIAL_PEERS", address)
        yield address
    logging.getLogger("p2pavg").setLevel(level)
    torch.set_num_threads(threads)


def run_on_all_peers(code, namespaces):
    """If one fails or hangs, the others' DHTs are shut down, which ends their waits."""
    assert set(re.findall(r"\d+\.\d+\.\d+\.\d+", code)) <= {"127.0.0.1"}, "tests use loopback alone"
    compiled = compile(code, "<the manual>", "exec")
    with concurrent.futures.ThreadPoolExecutor(PEERS) as pool:
        futures = [pool.submit(exec, compiled, namespace) for namespace in namespaces]
        try:
            for future in concurrent.futures.as_completed(futures, timeout=60):
                future.result()
        except BaseException:
            for namespace in namespaces:
                if "dht" in namespace:
                    namespace["dht"].shutdown()
            raise


def test_the_readme_pulls_an_adapter_and_loads_it(seed, tmp_path):
    (code,) = programs("README.md")
    (pull,) = [arguments for arguments in command_lines("README.md") if arguments[0] == "pull"]
    program = [sys.executable, "-m", "tests.readme_program", str(tmp_path), code, *pull]
    subprocess.run(program, cwd=ROOT, check=True, timeout=100)


def test_the_averaging_page_averages(seed, capsys):
    (code,) = programs("docs/reference/averaging.md")
    assert len(code.splitlines()) <= 10
    assert f"p2pavg dht --host-maddrs {LOCAL_SEED}" in quoted("docs/reference/averaging.md")
    run_on_all_peers(code.replace(LOCAL_SEED, seed), peers := [{}, {}])
    assert torch.equal(peers[0]["weights"], peers[1]["weights"])
    assert capsys.readouterr().out.count("peers now hold") == PEERS


def test_the_quick_start_trains(seed):
    (code,) = programs("docs/quickstart.md")
    run_on_all_peers(code, peers := [{}, {}])
    x = torch.linspace(-2, 2, 9).unsqueeze(1)
    one, other = (peer["model"](x) for peer in peers)
    assert torch.equal(one, other)
    assert (one - x.sin()).square().mean() < x.sin().var() / 5


def given(dht, path):
    """What the topic pages take for granted."""
    model = torch.nn.Linear(4, 2)
    return {
        "torch": torch,
        "p2pavg": p2pavg,
        "dht": dht,
        "model": model,
        "batches": itertools.repeat(torch.randn(32, 4)),
        "loss": lambda model, batch: model(batch).square().mean(),
        "path": path,
    }


@pytest.mark.parametrize("page", [page for page in PAGES if page not in STANDALONE and programs(page)])
def test_a_topic_pages_programs_run_in_order(page, seed, tmp_path):
    with p2pavg.DHT(seed) as first, p2pavg.DHT(seed) as second:
        peers = [given(first, tmp_path / "first"), given(second, tmp_path / "second")]
        if page == "docs/training.md":  # or one peer may finish so short a run before the other has its weights
            peers[1]["model"].load_state_dict(peers[0]["model"].state_dict())
        for code in programs(page):
            run_on_all_peers(code, peers)
            if "averager.step(" in code:
                assert torch.equal(peers[0]["model"].weight, peers[1]["model"].weight)


def test_excerpts_come_from_examples_that_are_run():
    tests = "".join(file.read_text() for file in (ROOT / "tests" / "examples").glob("*.py"))
    assert all(f'"{example.name}"' in tests for example in (ROOT / "docs" / "examples").glob("*.py"))
    excerpts = [match for page in PAGES for code in fences(page, "python") if (match := EXCERPT.match(code))]
    assert excerpts
    for match in excerpts:
        source = iter((ROOT / "docs" / match[1]).read_text().splitlines())
        for line in match.string[match.end() :].splitlines():
            assert any(line.strip() in each for each in source), f"{match[1]} has no {line!r}, or not in this order"


def test_every_fence_names_its_language():
    """Or a program could go unrun."""
    known = {"python", "sh", "text", "ini", "dockerfile"}
    assert [(page, t.info) for page in PAGES for t in tokens(page) if t.type == "fence" and t.info not in known] == []


def command_lines(page):
    """The arguments of each `p2pavg` in a shell block or a unit file."""
    for block in (*fences(page, "sh"), *fences(page, "ini")):
        for line in block.replace("\\\n", " ").splitlines():
            if match := re.search(
                r"(?:^|[\s(]|bin/)p2pavg +(?!p2pavg)(?=[a-z]|--version)([^|&;>)#]*?)(?:\d?>|[|&;)#]|$)", line
            ):
                yield shlex.split(match[1])


@pytest.mark.parametrize("page", [page for page in PAGES if any(command_lines(page))])
def test_command_lines_parse(page, capsys):
    for arguments in command_lines(page):
        try:
            cli.parse(arguments)
        except SystemExit as stop:  # with 0 after --version
            status = stop.code
        else:
            status = 0
        assert status == 0, capsys.readouterr().err


def anchors(page):
    headings = [after.content for before, after in itertools.pairwise(tokens(page)) if before.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    targets = [token.attrs.get("href") or token.attrs.get("src") for token in tokens(page)]
    for target in (urlsplit(target) for target in targets if target):
        if not target.scheme:
            file = (ROOT / page).parent / unquote(target.path) if target.path else ROOT / page
            yield file.resolve().relative_to(ROOT.resolve()).as_posix(), target.fragment


@pytest.mark.parametrize("page", PAGES)
def test_links_and_paths_lead_somewhere(page):
    texts = " ".join([*quoted(page), *fences(page, "sh")])
    paths = re.findall(r"(?<![\w/.~:-])(?:p2pavg|native|tests|scripts|docs|\.ci|\.github)/[\w./-]*", texts)
    paths += [f"scripts/{module}.py" for module in re.findall(r"-m scripts\.(\w+)", texts)]
    assert [path for path in (*paths, *(file for file, _ in links(page))) if not (ROOT / path).exists()] == []
    assert [(file, anchor) for file, anchor in links(page) if anchor and anchor not in anchors(file)] == []


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {file for file, _ in links("README.md")}


def test_the_reference_has_every_export_flag_and_variable():
    sources = "".join(file.read_text() for file in (ROOT / "p2pavg").rglob("*.py"))
    flags = {flag for command in COMMANDS for flag in flags_of(command)}
    expected = {*p2pavg.__all__, *COMMANDS, *flags, *re.findall(r"P2PAVG_[A-Z_]+", sources)}
    found = quoted_words("docs/api.md")
    assert expected - found == set()
    assert {word for word in found if word.startswith("--")} - flags == {"--version"}


def test_the_manual_has_every_member_and_parameter():
    members = {*" ".join(ATTRIBUTES.values()).split(), *(name.rpartition(".")[2] for name in SIGNATURES)}
    signatures = [each.replace("<factory>", "...") for each in SIGNATURES.values()]
    functions = [ast.parse(f"def _{signature}: pass").body[0].args for signature in signatures]
    parameters = {each.arg for arguments in functions for each in (*arguments.args, *arguments.kwonlyargs)}
    assert (members | parameters) - quoted_words(*PAGES) == set()


def test_the_porting_page_has_every_option_that_is_ignored_or_refused():
    options = {name for names in hivemind_options._OPTIONS.values() for name in names}
    assert options - quoted_words("docs/porting.md") == set()


def test_the_manual_is_short():
    words = sum(len((ROOT / page).read_text(encoding="utf-8").split()) for page in PAGES if page != "CHANGELOG.md")
    assert words < 20_000
