"""The terminal report. Peers' words go in only as `Text`, which rich never reads as markup."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence

from rich import box
from rich.console import Group, JustifyMethod, RenderableType
from rich.table import Table
from rich.text import Text

from p2pavg.diagnose.model import (
    Diagnosis,
    Finding,
    LinkHealth,
    ObservedLink,
    ObservedPeer,
    ObservedRun,
    RunState,
    Severity,
    Way,
)
from p2pavg.diagnose.words import (
    Names,
    activity_of,
    count,
    culprits,
    duration,
    figure,
    scope,
    size,
    state_of,
    tone,
    verdict,
)
from p2pavg.status.messages import AveragerStatus

MAX_ROWS = 32
MAX_MATRIX = 12
MAX_RUNS = 8
MAX_METRICS = 2  # columns of a run's table; its heading has them all
MAX_DEPARTED = 8
NAME_WIDTH = 32
BESIDE_ADDRESS = 58  # the least width that the other columns of the peers' table are readable in
_STYLES = {Severity.ERROR: "bold red", Severity.WARNING: "bold yellow", Severity.INFO: "bold blue"}
_STATES = {RunState.TRAINING: "bold green", RunState.STALLED: "bold red"}
_TROUBLE = (LinkHealth.DOWN, LinkHealth.ONE_WAY, LinkHealth.FLAKY, LinkHealth.SLOW)
_KEYS = {
    LinkHealth.DOWN: "X: no connection",
    LinkHealth.ONE_WAY: "X: no connection",
    LinkHealth.FLAKY: "3r: three resets",
    LinkHealth.SLOW: "~: slow",
    LinkHealth.IDLE: ".: idle",
}


def report(diagnosis: Diagnosis, width: int) -> RenderableType:
    names, blamed, worst = Names(diagnosis.peers), culprits(diagnosis), tone(diagnosis)
    heading = Text.assemble((verdict(diagnosis), _STYLES[worst] if worst else "bold green"), ": ", scope(diagnosis))
    sections = [_run(run, names, blamed) for run in diagnosis.runs[:MAX_RUNS]]
    sections += [*map(_finding, diagnosis.findings), *_departed(diagnosis)]
    if diagnosis.peers:
        sections += [_peers(diagnosis, names, blamed, width), *_prefixes(diagnosis), *_matrix(diagnosis, names)]
    return Group(heading, *(Group(Text(), section) for section in sections))


def _run(run: ObservedRun, names: Names, blamed: Mapping[str, Severity]) -> RenderableType:
    figures = [f"epoch {run.epoch}", f"{run.samples:,} samples"]
    if run.peers:
        figures += [f"{figure(run.samples_per_second)} a second", count(len(run.peers), "peer")]
    elif run.seconds_since_step is not None:
        figures.append(f"{duration(run.seconds_since_step)} ago")
    state = Text(state_of(run), _STATES.get(run.state, "bold blue"))
    heading = Text.assemble("Run ", _short(run.run_id, "bold"), ": ", state, ", ", ", ".join(figures))
    metrics = [Text(", ".join(f"{name} {figure(value)}" for name, value in run.metrics.items()))] if run.metrics else []
    if not run.peers:
        return heading
    shown = sorted(run.peers, key=lambda peer: len(run.peers) > MAX_ROWS and peer.peer_id not in blamed)[:MAX_ROWS]
    columns = sorted(run.metrics, key=lambda name: name != "loss")[:MAX_METRICS]
    headers = ("Epoch", "Samples/s", "Last share", "Computing")
    table = _table("Trainer", "Doing", *headers, "Route", right=headers)
    for name in columns:
        table.add_column(_short(name), justify="right", overflow="fold")
    for peer in shown:
        style = _STYLES[blamed[peer.peer_id]] if peer.peer_id in blamed else ""
        table.add_row(
            _short(names(peer.peer_id), style),
            activity_of(peer),
            str(peer.epoch),
            figure(peer.samples_per_second),
            *("" if fraction is None else f"{fraction:.0%}" for fraction in (peer.share, peer.computing)),
            peer.route,
            *(figure(peer.metrics[name]) if name in peer.metrics else "" for name in columns),
        )
    if hidden := len(run.peers) - len(shown):
        table.caption = f"and {count(hidden, 'more trainer')}, which --html and --json list"
    return Group(heading, *metrics, Text(), table)


def _departed(diagnosis: Diagnosis) -> Iterator[Table]:
    table = _table("Departed", "Ago", "From", "Why", right=["Ago"])
    for each in diagnosis.departed[:MAX_DEPARTED]:
        run = "" if each.run_id is None else Text.assemble(_short(each.run_id), f", epoch {each.epoch}")
        table.add_row(_short(each.name), duration(each.seconds_ago), run, Text(each.detail))
    if (hidden := len(diagnosis.departed) - MAX_DEPARTED) > 0:
        table.caption = f"and {hidden} more within a day, which --html and --json list"
    if diagnosis.departed:
        yield table


def _finding(finding: Finding) -> RenderableType:
    grid = Table.grid(padding=(0, 1))
    grid.add_column(width=7, no_wrap=True)
    grid.add_column(overflow="fold")
    grid.add_row(Text(finding.severity.upper(), _STYLES[finding.severity]), Text(finding.message, "bold"))
    for line in finding.evidence:
        grid.add_row(Text("-", "dim", justify="right"), Text(line))
    grid.add_row(Text("fix:", "cyan", justify="right"), Text(finding.advice))
    return grid


def _table(*headers: str, right: Sequence[str] = ()) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1), caption_justify="left")
    for header in headers:
        justify: JustifyMethod = "right" if header in right else "left"
        table.add_column(header, justify=justify, overflow="fold", no_wrap=header == "Address")
    return table


def _short(name: str, style: str = "") -> Text:
    """Cut in the middle, since names tend to differ at one end."""
    return Text(name if len(name) <= NAME_WIDTH else f"{name[: NAME_WIDTH - 14]}...{name[-11:]}", style)


def _peers(diagnosis: Diagnosis, names: Names, blamed: Mapping[str, Severity], width: int) -> RenderableType:
    """An address is never folded, so that it can be copied. Where a column of them doesn't fit, they go below."""
    shown, split = list(diagnosis.peers), len(diagnosis.networks) > 1
    if len(shown) > MAX_ROWS:
        shown = sorted(shown, key=lambda peer: (peer.peer_id not in blamed, not peer.averagers))[:MAX_ROWS]
    fits = max(len(_address(peer)) for peer in shown) + BESIDE_ADDRESS <= width
    network = {peer_id: str(at) for at, each in enumerate(diagnosis.networks, 1) for peer_id in each}
    links: dict[str, list[ObservedLink]] = {peer.peer_id: [] for peer in diagnosis.peers}
    for link in diagnosis.links:
        for end in link.peers if link.health is not LinkHealth.IDLE else ():
            links[end].append(link)
    figures = ("Links", "Bad", "RTT", "Memory")
    place = [*(["Net"] if split else []), *(["Address"] if fits else [])]
    table = _table("", "Peer", *place, *figures, "Doing", right=figures)
    for peer in shown:
        own, severity = links[peer.peer_id], blamed.get(peer.peer_id)
        rtts, bad = [link.rtt for link in own if link.rtt is not None], sum(link.health in _TROUBLE for link in own)
        table.add_row(
            Text("!", _STYLES[severity]) if severity else "",
            _short(names(peer.peer_id), _STYLES[severity] if severity else ""),
            *([network.get(peer.peer_id, "")] if split else []),
            *([Text(_address(peer))] if fits else []),
            str(len(own)),
            Text(str(bad or ""), "red"),
            duration(statistics.median(rtts)) if rtts else "",
            size(peer.usage[-1].memory) if peer.usage else "",
            _doing(peer),
        )
    if hidden := len(diagnosis.peers) - len(shown):
        table.caption = f"and {count(hidden, 'more peer')}, which --html and --json list"
    if fits:
        return table
    return Group(table, Text(), *(Text.assemble(_short(names(peer.peer_id)), ": ", _address(peer)) for peer in shown))


def _address(peer: ObservedPeer) -> str:
    address = peer.addresses[0] if peer.addresses else "behind NAT" if peer.listens else "client"
    match address.split("/"):
        case ["", kind, host, "tcp", port]:
            return f"[{host}]:{port}" if kind == "ip6" else f"{host}:{port}"
    return address


def _doing(peer: ObservedPeer) -> Text:
    if not peer.reachable:
        return Text("no answer", "red")
    if not peer.averagers:
        return Text("DHT only", "dim")
    averager = max(peer.averagers, key=lambda each: (each.current is not None, each.payload_bytes))
    if averager.current:
        verb = "averaging" if averager.current.allreduce else "waiting"
        return Text(f"{verb} {duration(averager.current.seconds)}")
    if averager.trainer:
        return Text(f"epoch {averager.trainer.epoch}")
    number = _last_round([averager])
    return Text("no round yet" if number is None else f"after round {number}")


def _last_round(averagers: Sequence[AveragerStatus]) -> int | None:
    return max((step.number or 0 for each in averagers for step in each.steps if step.applied), default=None)


def _prefixes(diagnosis: Diagnosis) -> Iterator[Table]:
    groups: dict[str, list[AveragerStatus]] = {}
    for averager in (each for peer in diagnosis.peers for each in peer.averagers):
        groups.setdefault(averager.prefix, []).append(averager)
    figures = ("Peers", "Round", "Size", "Waiting", "Exchange")
    table = _table("Prefix", *figures, "Kernels", right=figures)
    for prefix, group in list(groups.items())[:MAX_ROWS]:
        steps = [step for each in group for step in each.steps if step.applied]
        table.add_row(
            _short(prefix),
            str(len(group)),
            str(_last_round(group) or ""),
            size(statistics.median_low(each.payload_bytes for each in group)),
            duration(statistics.median(step.matchmaking for step in steps)) if steps else "",
            duration(statistics.median(step.allreduce + step.commit for step in steps)) if steps else "",
            Text(", ".join(sorted({each.kernel for each in group}))),
        )
    if groups:
        yield table


def _matrix(diagnosis: Diagnosis, names: Names) -> Iterator[RenderableType]:
    """Only where it says more than the table does."""
    troubled = any(link.health in _TROUBLE for link in diagnosis.links)
    if len(diagnosis.peers) > MAX_MATRIX or not (troubled or diagnosis.probed):
        return
    cells = {
        (end, link.other(end)): _cell(link, way)
        for link in diagnosis.links
        for end, way in zip(link.peers, link.ways, strict=True)
    }
    numbers = [str(at) for at in range(1, len(diagnosis.peers) + 1)]
    table = _table("From / to", *numbers, right=numbers)
    for number, row in zip(numbers, diagnosis.peers, strict=True):
        label = Text.assemble((f"{number:>{len(numbers[-1])}} ", "dim"), _short(names(row.peer_id)))
        table.add_row(label, *(cells.get((row.peer_id, column.peer_id), "") for column in diagnosis.peers))
    unit = "Mbit/s" if diagnosis.probed else "round trips in ms"
    healths = {link.health for link in diagnosis.links}
    keys = dict.fromkeys(key for health, key in _KEYS.items() if health in healths)
    yield Group(table, Text("; ".join([unit, *keys]), "dim"))


def _cell(link: ObservedLink, way: Way) -> Text:
    if way.problem or link.health is LinkHealth.DOWN:
        return Text("X", "bold red")
    if link.health is LinkHealth.FLAKY:
        return Text(f"{link.resets}r", "bold red")
    if link.health is LinkHealth.IDLE:
        return Text(".", "dim")
    rtt = None if link.rtt is None or any(each.probed for each in link.ways) else link.rtt * 1e3
    figure = way.rate * 8e-6 if way.rate is not None else rtt
    text = "ok" if figure is None else f"{figure:.0f}" if figure >= 9.95 else f"{figure:.1f}"
    return Text(f"~{text}", "bold yellow") if link.health is LinkHealth.SLOW else Text(text, "green")
