"""Compact tables and a line plot, for suites that sweep M."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from benchmarks.harness import Row, Suite

LINE_STYLES = ("-", "--", ":", "-.")

Lines = dict[str, list[Row]]
"""The lines of a table or of a plot, by name. Each has a row for every M."""


def is_sweep(rows: Sequence[Row]) -> bool:
    return bool(rows) and all(row.m is not None for row in rows)


def _groups(suite: Suite, rows: Sequence[Row]) -> dict[str, Lines]:
    """Each case, with a line for each contender; or the first contender, with a line for each case."""
    groups: dict[str, Lines] = {}
    for row in rows:
        if suite.sweeps_every_contender:
            groups.setdefault(row.case, {}).setdefault(row.contender, []).append(row)
        elif row.contender == rows[0].contender:
            groups.setdefault(row.contender, {}).setdefault(row.case, []).append(row)
    return groups


def _ms(lines: Lines) -> list[int | None]:
    return list(dict.fromkeys(row.m for own in lines.values() for row in own))


def _table(heading: str, lines: Lines, cell: Callable[[Row], str]) -> list[list[str]]:
    ms = _ms(lines)
    body = [[name, *map(cell, own)] for name, own in lines.items()]
    return [[f"{heading}; M =", *map(str, ms)], ["---", *["--:"] * len(ms)], *body]


def _time(row: Row) -> str:
    return f"{row.median_us:.1f}" if row.status == "timed" else row.status


def _ratios(lines: Lines, baseline: str) -> list[list[str]]:
    def ratio(row: Row) -> str:
        return f"{row.speedup[baseline]:.2f}" if baseline in row.speedup else ""

    return _table(f"vs {baseline}", {name: own for name, own in lines.items() if name != baseline}, ratio)


def tables(suite: Suite, rows: Sequence[Row], baselines: Sequence[str]) -> Iterator[list[list[str]]]:
    """Each group's times, then its speeds relative to each baseline."""
    for group, lines in _groups(suite, rows).items():
        yield _table(f"{group}, µs", lines, _time)
        yield from (_ratios(lines, baseline) for baseline in baselines)


def legend(suite: Suite, rows: Sequence[Row]) -> str:
    subject = "the row" if suite.sweeps_every_contender else rows[0].contender
    text = f"\"vs\" is that contender's median over {subject}'s: above 1, the latter is faster."
    if spreads := [row.spread for row in rows if row.spread is not None]:
        typical, worst = statistics.median(spreads), max(spreads)
        text += f" The interquartile range is typically {typical:.1%} of the median, and at most {worst:.1%}."
    return text


def draw(figure: Any, suite: Suite, rows: Sequence[Row]) -> None:
    """A panel for each group and baseline."""
    groups = _groups(suite, rows)
    contents = list(itertools.product(groups, suite.baselines))
    figure.set_size_inches(9, 1.5 + 3 * len(contents))
    panels = figure.subplots(len(contents), sharex=len(groups) == 1, squeeze=False)[:, 0]
    for axes, (group, baseline) in zip(panels, contents, strict=True):
        _draw_panel(axes, groups[group], baseline)
        if suite.sweeps_every_contender:
            axes.set_title(group)
    panels[-1].set_xlabel("M")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)


def _draw_panel(axes: Any, lines: Lines, baseline: str) -> None:
    """The first word of a line's name picks its style, and the rest its colour."""
    words = {name: name.partition(" ") for name in lines if name != baseline}
    styles = list(dict.fromkeys(first for first, _, _ in words.values()))
    colours = list(dict.fromkeys(rest for _, _, rest in words.values()))
    for name, (first, _, rest) in words.items():
        speeds = [row.speedup.get(baseline, float("nan")) for row in lines[name]]
        style, colour = LINE_STYLES[styles.index(first) % len(LINE_STYLES)], f"C{colours.index(rest)}"
        axes.plot(
            [row.m for row in lines[name]], speeds, linestyle=style, color=colour, marker=".", label=name
        )
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.set_xticks(_ms(lines), [str(m) for m in _ms(lines)])
    axes.set_ylim(bottom=0)
    axes.set_ylabel(f"Speed relative to {baseline}")
