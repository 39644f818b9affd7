"""Results as text, and as rows of docs/performance.md with the chart that is drawn from them."""

from __future__ import annotations

import re
from pathlib import Path

from benchmarks.harness import Result, Target

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
_HEAD = "| Row | Median time | Against the target |\n|---|---|---|\n"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}" if seconds * scale < 999.5 else f"{seconds * scale:,.0f} {unit}"


def rounded(value: float) -> str:
    return f"{value:.3g}" if value < 999.5 else f"{value:.0f}"


def verdict(target: Target, missed: str) -> str:
    bound = "at most " if target.at_most else ""
    return (
        f"{target.label}: {rounded(target.value)} (target {bound}{target.goal:g}{'' if target.met else f', {missed}'})"
    )


def as_text(name: str, result: Result) -> str:
    lines = [f"  {who:<38}{duration(seconds):>10}" for who, seconds in result.seconds.items()]
    lines += [f"  {label}: {text}" for label, text in result.notes.items()]
    return "\n".join([name, *lines, *(f"  -> {verdict(target, 'MISSED')}" for target in result.targets)])


def save(table: str, name: str, result: Result) -> None:
    """Put a row in the page's table that follows the comment `<!-- table -->`, and draw the chart again."""
    times = [f"{who}: {duration(seconds)}" for who, seconds in result.seconds.items()]
    found = [verdict(target, "**missed**") for target in result.targets]
    found += [f"{label}: {text}" for label, text in result.notes.items()]
    line = f"| `{name}` | {'<br>'.join(times)} | {'<br>'.join(found)} |\n"
    page = PAGE.read_text(encoding="utf-8")
    place = re.search(rf"<!-- {table} -->\n((?:\|.*\n)*)", page)
    if place is None:
        raise SystemExit(f"{PAGE} has no comment <!-- {table} --> to put the row under")
    rows = {old.split("`")[1]: old for old in place[1].splitlines(keepends=True)[2:]} | {name: line}
    page = page[: place.start(1)] + _HEAD + "".join(rows.values()) + page[place.end(1) :]
    PAGE.write_text(page, encoding="utf-8")
    draw(page)


def draw(page: str) -> None:
    """A bar for the first ratio of each row that has a peer."""
    from matplotlib.figure import Figure

    bars = re.findall(r"^\| `(\S+)` \|.*?\| speed over (.+?): ([\d.]+) \(target ([\d.]+)", page, re.M)[::-1]
    figure = Figure(figsize=(11, 0.3 * len(bars) + 1), layout="constrained")
    axes = figure.subplots()
    for place, (_, _, value, goal) in enumerate(bars):
        ratio = float(value)
        axes.barh(place, ratio - 1, left=1, height=0.7, color="#3b78b5" if ratio >= float(goal) else "#e08a2e")
        axes.plot([float(goal)] * 2, [place - 0.4, place + 0.4], color="black")
        axes.text(max(ratio, float(goal), 1) * 1.06, place, f"{value}x", va="center")
    axes.set_yticks(range(len(bars)), [f"{name}, over {peer}" for name, peer, _, _ in bars])
    axes.set_xscale("log")
    axes.margins(x=0.1, y=0.01)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("The first ratio of each row. A black mark is the target; orange misses it.")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PAGE.with_suffix(".png"), dpi=100)
