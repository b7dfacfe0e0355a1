"""A suite's rows as a Markdown table, JSON and a plot."""

import dataclasses
import datetime
import importlib.metadata
import json
import platform
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import sweeps
from benchmarks.harness import Row, Suite

PACKAGES = (
    "gemm-amax",
    "nvidia-cutlass-dsl",
    "apache-tvm-ffi",
    "triton",
    "nvidia-cudnn-frontend",
    "torchao",
    "humming-kernels",
    "deepspeed",
    "transformers",
)
LEGEND = (
    "Spread is the interquartile range over the median. "
    "\"vs\" is that contender's median over the row's: above 1, the row is faster."
)


@dataclasses.dataclass(frozen=True)
class Environment:
    card: str
    date: str
    versions: Mapping[str, str | None]


def describe_environment(device: torch.device) -> Environment:
    versions = {"python": platform.python_version(), "torch": torch.__version__, "cuda": torch.version.cuda}
    versions |= {package: _installed_version(package) for package in PACKAGES}
    return Environment(torch.cuda.get_device_name(device), datetime.date.today().isoformat(), versions)


def _installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def write(suite: Suite, rows: Sequence[Row], environment: Environment, folder: Path) -> str:
    """Writes the suite's .md, .json and .png, and returns the Markdown."""
    text = _markdown(suite, rows, environment)
    record = {
        "suite": suite.name,
        "title": suite.title,
        **dataclasses.asdict(environment),
        "rows": [dataclasses.asdict(row) for row in rows],
    }
    (folder / f"{suite.name}.md").write_text(text, encoding="utf-8")
    (folder / f"{suite.name}.json").write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    _plot(suite, rows, environment, folder / f"{suite.name}.png")
    return text


def _format_table(table: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in table)


def _full_table(rows: Sequence[Row], baselines: Sequence[str]) -> list[list[str]]:
    has_peaks = any(row.peak_bytes for row in rows)
    figures = ["Median, µs", "Spread", *(f"vs {name}" for name in baselines), *["Peak, GB"] * has_peaks]
    table = [["Case", "Contender", *figures], ["---", "---", *["--:"] * len(figures)]]
    for row in rows:
        times = [f"{row.median_us:.1f}", f"{row.spread:.1%}"] if row.status == "timed" else [row.status, ""]
        ratios = [f"{row.speedup[name]:.2f}×" if name in row.speedup else "" for name in baselines]
        peak = f"{row.peak_bytes / 1e9:.2f}" if row.peak_bytes else ""
        table.append([row.case, row.contender, *times, *ratios, *[peak] * has_peaks])
    return table


def _markdown(suite: Suite, rows: Sequence[Row], environment: Environment) -> str:
    baselines = [name for name in suite.baselines if any(name in row.speedup for row in rows)]
    if sweeps.is_sweep(rows):
        body = [*map(_format_table, sweeps.tables(suite, rows, baselines)), sweeps.legend(suite, rows)]
    else:
        body = [_format_table(_full_table(rows, baselines)), LEGEND]
    versions = ", ".join(f"{name} {version}" for name, version in environment.versions.items() if version)
    notes = dict.fromkeys(
        f"- {row.contender}, {row.status}: {' '.join(row.reason.split())}" for row in rows if row.reason
    )
    paragraphs = [
        f"## {suite.title}",
        f"`python -m benchmarks {suite.name}` on {environment.card}, {environment.date} ({versions})",
        *body,
        "\n".join(notes),
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _plot(suite: Suite, rows: Sequence[Row], environment: Environment, path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print(f"{path.name} was not drawn: the plot needs matplotlib", file=sys.stderr)
        return

    figure = Figure(layout="constrained")
    (sweeps.draw if sweeps.is_sweep(rows) else _draw_bars)(figure, suite, rows)
    figure.suptitle(f"{suite.title}\n{environment.card}", wrap=True)
    figure.savefig(path, dpi=150)


def _draw_bars(figure: Any, suite: Suite, rows: Sequence[Row]) -> None:
    baseline = suite.baselines[0]
    shown = [row for row in rows if baseline in row.speedup]
    cases = list(dict.fromkeys(row.case for row in shown))
    contenders = list(dict.fromkeys(row.contender for row in shown))

    figure.set_size_inches(8, 2 + 0.22 * len(shown))
    axes = figure.subplots()
    for place, contender in enumerate(contenders):
        own = [row for row in shown if row.contender == contender]
        thickness = 0.8 / len(contenders)
        positions = [cases.index(row.case) - 0.4 + (place + 0.5) * thickness for row in own]
        bars = axes.barh(positions, [row.speedup[baseline] for row in own], thickness, label=contender)
        axes.bar_label(bars, [f"{row.median_us:.1f} µs" for row in own], padding=3, fontsize=8)
    axes.set_yticks(range(len(cases)), cases)
    axes.invert_yaxis()
    axes.margins(x=0.15, y=0.02)
    axes.set_xlabel(f"Speed relative to {baseline} (longer is faster)")
    if shown:
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
