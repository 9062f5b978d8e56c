"""One self-contained page. Its script gets the diagnosis as data, and makes only text nodes of what peers said."""

from __future__ import annotations

import base64
import hashlib
from pathlib import Path
from string import Template

import msgspec
from msgspec.structs import replace

from p2pavg.diagnose.model import Diagnosis
from p2pavg.diagnose.words import Names, activity_of, culprits, scope, state_of, tone, verdict
from p2pavg.run.record import run_option

_ASSETS = Path(__file__).with_name("assets")
_SCRIPTS = ("parts", "graph", "matrix", "timeline", "events", "keeping", "charts", "runs", "details", "page")


def page_data(diagnosis: Diagnosis, refresh: float | None = None) -> bytes:
    """Links name peers by index, and rosters are left out: both grow with the square of the swarm."""
    names, index = Names(diagnosis.peers), {peer.peer_id: at for at, peer in enumerate(diagnosis.peers)}
    peers = [
        replace(
            peer, averagers=tuple(replace(each, roster=(), last_members=(), partners=()) for each in peer.averagers)
        )
        for peer in diagnosis.peers
    ]
    links = [
        (index[link.peers[0]], index[link.peers[1]], link.health, link.route, *link.ways) for link in diagnosis.links
    ]
    shown = {
        "peers": peers,
        "links": links,
        "labels": [names(peer.peer_id) for peer in peers],
        "culprits": culprits(diagnosis),
        "verdict": verdict(diagnosis),
        "tone": tone(diagnosis) or "ok",
        "states": [[state_of(run), [activity_of(peer) for peer in run.peers]] for run in diagnosis.runs],
        "run_options": [run_option(run.run_id) for run in diagnosis.runs],  # quoted for a shell
        "scope": scope(diagnosis),
        "refresh": refresh,
    }
    return msgspec.json.encode(msgspec.structs.asdict(diagnosis) | shown)


def to_html(diagnosis: Diagnosis, refresh: float | None = None) -> str:
    """With `refresh`, the page fetches `page.json` from beside itself every so many seconds."""
    style, script = _read("uplot/uPlot.min.css") + _read("page.css"), "".join(_read(f"{name}.js") for name in _SCRIPTS)
    library = f"/*\n{_read('uplot/LICENSE')}*/\n{_read('uplot/uPlot.iife.min.js')}"
    scripts = f"{_digest(library)} {_digest(script)}"
    policy = f"default-src 'none'; img-src data:; style-src {_digest(style)}; script-src {scripts}"
    return Template(_read("page.html")).substitute(
        policy=policy + ("; connect-src 'self'" if refresh else ""),
        style=style,
        library=library,
        script=script,
        data=page_data(diagnosis, refresh).decode().replace("<", "\\u003c"),  # so that no name can end the element
    )


def _read(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
