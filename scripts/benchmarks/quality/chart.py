"""The comparisons as an SVG dot plot. Each row is scaled so that one machine and averaging at every step line up."""

from collections.abc import Sequence
from xml.sax.saxutils import escape

from scripts.benchmarks.quality.rows import Comparison

WIDTH, LEFT, ALONE, EVERY_STEP, TOP, ROW = 800, 290, 500, 740, 84, 17
BLUE, ORANGE, GREY = "#1f6fd0", "#d9822b", "#8a929c"
TITLES = {
    "scratch": "A tiny transformer, from scratch",
    "tune": "Its fine-tune",
    "images": "An image classifier",
    "lora": "distilgpt2 with LoRA",
    "whole": "All of distilgpt2",
}


def _text(x: float, y: float, text: str, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {more}>{escape(text)}</text>'


def _dot(row: Comparison, method: str, y: int, colour: str) -> str:
    alone, every_step = row.losses["alone"], row.losses["every step"]
    x = ALONE + (EVERY_STEP - ALONE) * (alone - row.losses[method]) / (alone - every_step)
    if x >= LEFT:
        return f'<circle cx="{min(x, WIDTH - 6):.0f}" cy="{y - 4}" r="4.5" fill="{colour}"/>'
    return f'<path d="M{LEFT - 5} {y - 4}l9 -5v10z" fill="{colour}"/>'


def render(rows: Sequence[Comparison]) -> str:
    parts, y = [], TOP
    for task in dict.fromkeys(each.task for each in rows):
        parts.append(_text(10, y, TITLES[task], 'font-weight="bold"'))
        for row in (each for each in rows if each.task == task):
            y += ROW
            label = f"{row.peers} peers, {row.epochs} epochs of {row.steps // row.epochs} steps"
            parts.append(_text(20, y, f"{label}, streaming" if row.streams else label))
            parts.append(f'<path d="M{LEFT} {y - 4}H{WIDTH - 10}" stroke="#eceef0"/>')
            parts += [_dot(row, "paper", y, ORANGE), _dot(row, "default", y, BLUE)]
        y += ROW + 6
    lines = {ALONE: "one machine", EVERY_STEP: "averaging at every step"}
    size = f'width="{WIDTH + 20}" height="{y}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#222">',
            f'<rect {size} fill="white"/>',
            _text(10, 22, "Held-out loss after equal steps. Further right is better", 'font-size="14"'),
            _text(10, 44, "● the default", f'fill="{BLUE}"'),
            _text(110, 44, "● the paper's 0.7 and 0.9; ◀ off the scale", f'fill="{ORANGE}"'),
            *(_text(x, TOP - 20, name, 'text-anchor="middle"') for x, name in lines.items()),
            *(f'<path d="M{x} {TOP - 14}V{y - ROW}" stroke="{GREY}"/>' for x in lines),
            *parts,
            "</svg>\n",
        ]
    )
