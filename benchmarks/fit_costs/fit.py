"""Fit the constants to measured times, and report the regret before and after."""

import json
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import shapes
from benchmarks.fit_costs.measure import Record
from gemm_amax._core import cost, cost_table
from gemm_amax._core.cost import Constants, Effort

Table = Mapping[str, Constants]
FITTED_SHAPES = {
    *(shape for model in shapes.DENSE[::2] for shape in model.projections),
    *((model.experts, *shape) for model in shapes.MIXTURES[::2] for shape in model.mlp),
}


def _chosen(record: Record, table: Table) -> float:
    """The time of the option that this table would choose."""

    def estimate(option: Record) -> float:
        efforts = [Effort(*each) for each in option["efforts"]]
        return round(sum(cost.formula(each, table[each.row], record["memory_rate"]) for each in efforts), 6)

    return min(record["options"], key=estimate)["time"]


def regrets(records: Sequence[Record], table: Table) -> list[float]:
    return [_chosen(each, table) / min(option["time"] for option in each["options"]) for each in records]


def fitted(records: Sequence[Record], table: Table, iterations: int = 600) -> dict[str, Constants]:
    """By descent from `table`, on the logarithms of the times, and mostly on their order within a problem.

    A constant that is 0 stays so, and so does all of a row that was not timed. `memory` stays too, since it
    stands for cards with slower memory than the one that was timed.
    """
    options = [(index, option) for index, record in enumerate(records) for option in record["options"]]
    efforts = [(place, each) for place, (_, option) in enumerate(options) for each in option["efforts"]]
    names = list(table)
    rows, owners = (
        torch.tensor(each) for each in zip(*((names.index(e[0]), p) for p, e in efforts), strict=True)
    )
    counts = Effort("", *torch.tensor([each[1:] for _, each in efforts], dtype=torch.float64).T)
    problems, times = (
        torch.tensor([index for index, _ in options]),
        torch.tensor([each["time"] for _, each in options]),
    )
    rates: Any = torch.tensor([each["memory_rate"] for each in records])[problems[owners]]

    def of_each_problem(values: torch.Tensor, how: str) -> torch.Tensor:
        return values.new_zeros(len(records)).scatter_reduce(0, problems, values, how, include_self=False)[
            problems
        ]

    start = torch.tensor(list(table.values()), dtype=torch.float64)
    closeness, changes = (
        (of_each_problem(times, "amin") / times) ** 2,
        torch.zeros_like(start, requires_grad=True),
    )
    larger: Any = torch.maximum
    optimizer = torch.optim.Adam([changes], lr=0.01)
    for _ in range(iterations):
        constants = Constants(*(start * changes.exp())[rows].T)
        each: Any = cost.formula(counts, constants, rates, larger)
        errors = (each.new_zeros(len(times)).index_add(0, owners, each) / times).log()
        in_order = errors - of_each_problem(errors, "mean")
        misfit = closeness * ((in_order**2 + 1e-4).sqrt() + 0.25 * (errors**2 + 1e-4).sqrt())
        optimizer.zero_grad()
        (misfit.sum() + 0.5 * (changes**2).sum()).backward()
        optimizer.step()
        changes.data[:, Constants._fields.index("memory")] = 0
    values = (start * changes.detach().exp()).tolist()
    return {
        name: Constants(*(float(f"{x:.4g}") for x in row)) for name, row in zip(names, values, strict=True)
    }


def _summary(ratios: Sequence[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.3f} (worst {max(ratios):.2f})"


def read(file: Path) -> list[Record]:
    """The lines that have times. A run that was killed may have left the last one unfinished."""
    records = [json.loads(line) for line in file.read_text().splitlines(keepends=True) if line.endswith("\n")]
    print(f"{len(records)} cases, of which {sum('error' in each for each in records)} failed")
    return [each for each in records if each.get("options") and min(o["time"] for o in each["options"]) > 0]


def write(table: Table, file: Path) -> None:
    rows = "".join(f'    "{name}": ({", ".join(f"{x:g}" for x in row)}),\n' for name, row in table.items())
    file.write_text(re.sub(r"(?s)(?<= = {\n).*(?=}\n)", rows, file.read_text()))


def fit(files: Sequence[Path], is_written: bool) -> None:
    """To half of the models, so that the other half shows how the table does on shapes it has not seen."""
    records, before = [each for file in files for each in read(file)], cost.CONSTANTS
    known = [each for each in records if tuple(each["case"][-1]) in FITTED_SHAPES]
    after, groups = fitted(known, before), defaultdict(list)
    for record, *ratios in zip(records, regrets(records, before), regrets(records, after), strict=True):
        entry, _, _, precision, rows, shape = record["case"]
        half = "fitted" if tuple(shape) in FITTED_SHAPES else "unseen"
        groups[f"{entry}, {precision}, {'up to' if rows <= 128 else 'over'} 128 rows, {half}"].append(ratios)
        groups[f"all, {half}"].append(ratios)
    print(f"{'Regret':<46}{'cases':<7}{'before':<22}after")
    for name, each in sorted(groups.items()):
        summaries = "".join(f"{_summary(column):<22}" for column in zip(*each, strict=True))
        print(f"{name:<46}{len(each):<7}{summaries}")
    if is_written:
        write(after, Path(cost_table.__file__))
