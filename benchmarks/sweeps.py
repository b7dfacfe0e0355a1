"""Compact tables and a line plot, for suites that sweep M."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.harness import Row, Suite

LINE_STYLES = ("-", "--", ":")


def is_sweep(rows: Sequence[Row]) -> bool:
    return bool(rows) and all(row.m is not None for row in rows)


def _series(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """The first contender's rows, by case."""
    series: dict[str, list[Row]] = {}
    for row in rows:
        if row.contender == rows[0].contender:
            series.setdefault(row.case, []).append(row)
    return series


def tables(rows: Sequence[Row], baselines: Sequence[str]) -> list[list[list[str]]]:
    """The first contender's times, then its speed relative to each baseline."""
    series, ms = _series(rows), list(dict.fromkeys(row.m for row in rows))

    def table(heading: str, cell: Callable[[Row], str]) -> list[list[str]]:
        body = [[case, *map(cell, own)] for case, own in series.items()]
        return [[f"{heading}; M =", *map(str, ms)], ["---", *["--:"] * len(ms)], *body]

    def time(row: Row) -> str:
        return f"{row.median_us:.1f}" if row.status == "timed" else row.status

    def ratios(name: str) -> list[list[str]]:
        return table(f"vs {name}", lambda row: f"{row.speedup[name]:.2f}" if name in row.speedup else "")

    return [table(f"{rows[0].contender}, µs", time), *map(ratios, baselines)]


def legend(rows: Sequence[Row]) -> str:
    text = f"\"vs\" is that contender's median over {rows[0].contender}'s: above 1, the latter is faster."
    if spreads := [row.spread for row in rows if row.spread is not None]:
        typical, worst = statistics.median(spreads), max(spreads)
        text += f" The interquartile range is typically {typical:.1%} of the median, and at most {worst:.1%}."
    return text


def draw(figure: Any, suite: Suite, rows: Sequence[Row]) -> None:
    """A panel for each baseline. A case's first word picks its line's style, and the rest its colour."""
    series = _series(rows)
    words = {case: case.partition(" ") for case in series}
    styles = list(dict.fromkeys(first for first, _, _ in words.values()))
    colours = list(dict.fromkeys(rest for _, _, rest in words.values()))
    ms = list(dict.fromkeys(row.m for row in rows))

    figure.set_size_inches(9, 1.5 + 3 * len(suite.baselines))
    panels = figure.subplots(len(suite.baselines), sharex=True, squeeze=False)[:, 0]
    for axes, baseline in zip(panels, suite.baselines, strict=True):
        for case, own in series.items():
            first, _, rest = words[case]
            speeds = [row.speedup.get(baseline, float("nan")) for row in own]
            style, colour = LINE_STYLES[styles.index(first) % len(LINE_STYLES)], f"C{colours.index(rest)}"
            axes.plot([row.m for row in own], speeds, linestyle=style, color=colour, marker=".", label=case)
        axes.axhline(1, color="grey", linewidth=0.8)
        axes.set_xscale("log", base=2)
        axes.set_xticks(ms, [str(m) for m in ms])
        axes.set_ylim(bottom=0)
        axes.set_ylabel(f"Speed relative to {baseline}")
    panels[-1].set_xlabel("M")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
