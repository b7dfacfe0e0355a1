"""Fit the table of costs: `python -m benchmarks.fit_costs measure FILE` on a GPU, and then `fit FILE`.

`measure` appends a line of JSON for each problem, with the time of every candidate and schedule that might
win. `fit` needs no GPU. Its measure of a table is the regret: the time of what it chooses, over the best.
"""

import argparse
import functools
import itertools
import json
import math
import os
import random
import re
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from api_base.device import Device
from gemm_amax import BlockScaledTensor, Gated, _routes, gemm, grouped_gemm, quantize
from gemm_amax._api.linear import Linear
from gemm_amax._api.quantizers import part_shapes
from gemm_amax._core import cost, cost_table
from gemm_amax._core.cost import Constants, Effort
from gemm_amax._core.plan import InPyTorch, Plan
from gemm_amax._core.problem import Amax, Buffers, GemmProblem
from gemm_amax._core.route import LIBRARY, Untimed
from gemm_amax.fp8_gemm import matmul_fp8
from gemm_amax_kernels.config.formats import FORMATS

ROWS = (1, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096)
# fmt: off
DENSE = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (4096, 1024), (1024, 2048), (6144,
    1024), (1024, 3072), (1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584), (4096, 2304), (2304,
    2048), (18432, 2304), (2304, 9216), (4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944), (1792,
    5120), (5120, 1280), (8704, 5120), (5120, 4352), (9216, 3072), (3072, 3072), (16384, 3072), (3072,
    8192))
MIXTURES = ((4, (32, 5760, 2880)), (4, (32, 2880, 2880)), (8, (128, 1536, 2048)), (8, (128, 2048, 768)),
    (8, (256, 512, 7168)), (8, (256, 7168, 256)), (2, (8, 14336, 4096)), (2, (8, 4096, 7168)), (4, (60,
    2816, 2048)), (4, (60, 2048, 1408)))
# fmt: on
POOL_BYTES = 2**32  # from which all weights are cut
# A contender's estimate is within so many times the least. Of each candidate, only the best few are.
_CLOSE, _SCHEDULES, _LONGEST = 1.7, 3, 2000
_REPLAYS, _FLUSHED_BYTES = 3, 2**28
Record = dict[str, Any]
Table = Mapping[str, Constants]


class Case(NamedTuple):
    entry: str
    a: str | None  # a format, which a layer quantizes to by itself
    b: str
    precision: str
    rows: int
    shape: tuple[int, ...]


def cases() -> list[Case]:
    """In a fixed random order, so that a run that ends early has seen some of everything."""
    plain: list[Any] = [(None, format, "exact") for format in ("nvfp4", "mxfp4", "mxfp8")]
    fast: list[Any] = [("mxfp8", format, "fast") for format in ("mxfp4", "mxfp8")]
    stored = [(format, format, "exact") for format in ("nvfp4", "mxfp8")]
    entries = {"layer": plain + fast, "gemm": stored + fast, "gated": fast[:1], "matmul_fp8": plain[2:]}
    weights = DENSE
    dense = [
        Case(entry, a, b, precision, rows, shape)
        for entry, kinds in entries.items()
        for (a, b, precision), rows, shape in itertools.product(kinds, ROWS, weights)
    ]
    grouped = [
        Case("experts", a, b, precision, tokens * top, shape)
        for (a, b, precision), tokens, (top, shape) in itertools.product(plain + fast, ROWS, MIXTURES)
    ]
    rng = random.Random(0)
    mixed = grouped + rng.sample(dense, min(len(dense), 3 * len(grouped)))
    return rng.sample(mixed, len(mixed))


class Weights:
    """Random bytes that are valid in every format, so that a new weight costs nothing."""

    def __init__(self, device: torch.device) -> None:
        pool = functools.partial(torch.empty, dtype=torch.uint8, device=device)
        self.elements = pool(POOL_BYTES).random_(0, 256).bitwise_and_(0xB7)
        self.scales = pool(POOL_BYTES // 8).random_(120, 127)

    def tensor(self, format: str, shape: Sequence[int]) -> BlockScaledTensor:
        stored, (scale_bytes,), _ = part_shapes(shape, FORMATS[format])
        elements = self.elements[: math.prod(stored)].view(stored)
        return BlockScaledTensor(elements, self.scales[:scale_bytes], None, format, shape[-1])

    def another(self, given: Buffers, index: int) -> Buffers:
        """With a weight that lies further on. Plans take only addresses."""

        def moved(part: torch.Tensor, pool: torch.Tensor) -> torch.Tensor:
            return pool[index * part.nbytes % (len(pool) - part.nbytes) // 1024 * 1024 :]

        scales = moved(given.sfb, self.scales) if given.sfb.dtype == torch.uint8 else given.sfb
        return given._replace(b=moved(given.b, self.elements), sfb=scales)


def _call(case: Case, weights: Weights) -> None:
    entry, a_format, b_format, precision, rows, (*experts, n, k) = case
    device, b = weights.elements.device, weights.tensor(b_format, case.shape)
    x = torch.randn(rows, k, dtype=torch.bfloat16, device=device)
    if entry == "layer":
        Linear().run(x, b, None, a_format, precision)
    elif entry == "matmul_fp8":
        matmul_fp8(x, weights.elements[: k * n].view(k, n), torch.ones(k * n // 128, device=device), 128)
    elif entry == "experts":
        chosen = torch.randint(experts[0], (rows,), generator=torch.Generator().manual_seed(rows))
        ends = (chosen[:, None] <= torch.arange(experts[0])).sum(0).int().to(device)
        grouped_gemm(quantize(x, a_format) if a_format else x, b, ends, precision=precision)
    else:
        activation = Gated() if entry == "gated" else None
        gemm(quantize(x, a_format) if a_format else x, b, precision=precision, activation=activation)


def _described(case: Case, weights: Weights, arch: str) -> tuple[GemmProblem, Buffers]:
    """What the public call would plan, and run that plan on."""
    seen = []

    def spy(problem: GemmProblem, device: Device) -> Plan:
        return InPyTorch(lambda tensors, factor: seen.append((problem, Buffers(*tensors))))

    with _routes.replaced(arch, GemmProblem, lambda kind, usual: [Untimed("spy", spy)] if usual else []):
        _call(case, weights)
    ((problem, given),) = seen
    if problem.groups:  # as a layer has it
        return problem._replace(epilogue=problem.epilogue._replace(amax=Amax.UNWANTED)), given._replace(
            amax=None
        )
    return problem, given


class Clock:
    """Times calls in a CUDA graph, each after a torch kernel as in a model, with nothing of theirs in L2."""

    def __init__(self) -> None:
        torch.cuda.set_stream(torch.cuda.Stream())  # The default one cannot be captured.
        self._small, self._large = (
            torch.zeros(1024, device="cuda"),
            torch.zeros(_FLUSHED_BYTES // 4, device="cuda"),
        )
        self._small.add_(1)
        self._pool = torch.cuda.graph_pool_handle()
        self._anchor = self._captured([lambda: torch.zeros(1, device="cuda")])  # It keeps the pool alive.

    def _captured(self, calls: Sequence[Callable[[], object]]) -> torch.cuda.CUDAGraph:
        calls[0]()  # A kernel's first launch loads it.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=self._pool)
        try:
            for call in calls:
                self._small.add_(1)
                call()
        finally:
            graph.capture_end()
        return graph

    def __call__(self, contenders: Sequence[Sequence[Callable[[], object]]]) -> list[float]:
        """Each one's µs a call. They take turns, after a round that uploads the graphs."""
        nothing = [lambda: None] * len(contenders[0])
        graphs = [self._captured(calls) for calls in (nothing, *contenders)]
        events: list[list[Any]] = [[] for _ in graphs]
        for _, (graph, own) in itertools.product(range(1 + _REPLAYS), zip(graphs, events, strict=True)):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            self._large.sum()
            start.record()
            graph.replay()
            end.record()
            own.append((start, end))
        torch.cuda.synchronize()
        idle, *times = (
            statistics.median(start.elapsed_time(end) for start, end in own[1:]) for own in events
        )
        return [1e3 * (each - idle) / len(nothing) for each in times]


def time_case(case: Case, weights: Weights, gpu: Device, clock: Callable[..., list[float]]) -> list[Record]:
    problem, given = _described(case, weights, gpu.arch)
    costs = [(each, each.cost(problem, gpu)) for each in _routes.candidates(gpu.arch, problem)]
    options = [
        (whole.time - whole.options[0].time + option.time, candidate, option, whole.before)
        for candidate, whole in costs
        if whole and whole.time < LIBRARY.time
        for option in whole.options[:_SCHEDULES]
    ]
    least = min(estimate for estimate, *_ in options)
    if least > _LONGEST:
        return []
    copies = [weights.another(given, index) for index in range(6 if least < 60 else 3 if least < 300 else 1)]
    records, contenders = [], []
    for estimate, candidate, option, before in options:
        if estimate <= _CLOSE * least:
            plan = candidate.plan(problem, option.schedule, gpu)
            contenders.append([functools.partial(plan.run, each) for each in copies])
            records.append({"name": candidate.name, "efforts": [*before, *option.efforts]})
    return [record | {"time": each} for record, each in zip(records, clock(contenders), strict=True)]


def measure(file: Path, seconds: float, first: int) -> None:
    deadline, where = time.monotonic() + seconds, torch.device("cuda", 0)
    gpu, clock = _routes.supported_device(where, "fit_costs"), Clock()
    weights, failures = Weights(where), 0
    for index, case in list(enumerate(cases()))[first:]:
        record: Record = {"case": case, "gpu": gpu.name, "memory_rate": gpu.memory_rate}
        try:
            record["options"] = time_case(case, weights, gpu, clock)
        except Exception as error:
            record["error"], failures = repr(error)[:500], failures + 1
        with file.open("a") as lines:
            print(json.dumps(record), file=lines)
        if (left := deadline - time.monotonic()) < 0:
            break
        if "error" in record and not _is_usable(clock):  # A new process goes on, if it has time to start.
            print(f"{case} spoiled the process: {record['error']}", flush=True)
            if left < 20:
                break
            rest = ["measure", str(file), "--seconds", str(left - 15), "--first", str(index + 1)]
            os.execv(sys.executable, [sys.executable, "-m", "benchmarks.fit_costs", *rest])
    print(f"{file}: reached case {index + 1}, and {failures} failed")


def _is_usable(clock: Clock) -> bool:
    try:
        clock([[lambda: None]])
    except Exception:
        return False
    return True


def _chosen(record: Record, table: Table, allowed: Callable[[Record], bool] = lambda _: True) -> float:
    """The time of the option that this table would choose."""

    def estimate(option: Record) -> float:
        efforts = [Effort(*each) for each in option["efforts"]]
        return round(sum(cost.formula(each, table[each.row], record["memory_rate"]) for each in efforts), 6)

    return min(filter(allowed, record["options"]), key=estimate)["time"]


def regrets(records: Sequence[Record], table: Table) -> list[float]:
    return [_chosen(each, table) / min(option["time"] for option in each["options"]) for each in records]


def fitted(records: Sequence[Record], table: Table, iterations: int = 600) -> dict[str, Constants]:
    """By descent from `table`, on the logarithms of the times, and mostly on their order within a problem.

    A constant that is 0 stays so, but for the memory's. So does all of a row that was not timed.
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
    reading = rows[torch.as_tensor(counts.bytes) > 0].unique()
    start[reading, -1] = start[reading, -1].clamp(min=1.0)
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
    values = (start * changes.detach().exp()).tolist()
    return {
        name: Constants(*(float(f"{x:.4g}") for x in row)) for name, row in zip(names, values, strict=True)
    }


def _summary(ratios: Sequence[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.3f} (worst {max(ratios):.2f})"


def _special_cases(records: Sequence[Record], table: Table) -> Iterator[str]:
    """What each gains, as the time without it over the time with it, where it changes the choice."""

    def gains(without: Callable[[Record], float]) -> str:
        ratios = [ratio for each in records if (ratio := without(each) / _chosen(each, table)) != 1]
        return f"{_summary(ratios).replace('worst', 'most')} in {len(ratios)} cases" if ratios else "nothing"

    def in_two_passes(record: Record) -> float:
        return _chosen(record, table, lambda option: "one pass" not in option["name"])

    yield f"Folding both operands in one pass gains {gains(in_two_passes)}"
    for loop, is_fast in (("exact", False), ("fast", True)):
        plain = {
            name: table[name.removesuffix(", refetching")] for name in table if ("fast" in name) == is_fast
        }
        gain = gains(functools.partial(_chosen, table={**table, **plain}))
        yield f"The {loop} loop's rows for refetching gain {gain}"


def read(file: Path) -> list[Record]:
    """The lines that have times. A run that was killed may have left the last one unfinished."""
    records = [json.loads(line) for line in file.read_text().splitlines(keepends=True) if line.endswith("\n")]
    print(f"{len(records)} cases, of which {sum('error' in each for each in records)} failed")
    return [each for each in records if each.get("options") and min(o["time"] for o in each["options"]) > 0]


def write(table: Table, file: Path) -> None:
    rows = "".join(f'    "{name}": ({", ".join(f"{x:g}" for x in row)}),\n' for name, row in table.items())
    file.write_text(re.sub(r"(?s)(?<= = {\n).*(?=}\n)", rows, file.read_text()))


def fit(files: Sequence[Path], is_written: bool) -> None:
    records, before = [each for file in files for each in read(file)], cost.CONSTANTS
    after, groups = fitted(records, before), defaultdict(list)
    # Each half of the weights is judged by a table that was fitted to the other half.
    weights = sorted({tuple(each["case"][-1]) for each in records})
    halves = [[each for each in records if tuple(each["case"][-1]) in weights[half::2]] for half in (0, 1)]
    for judged, known in (halves, halves[::-1]):
        tables = (before, after, fitted(known, before))
        for record, *ratios in zip(judged, *(regrets(judged, table) for table in tables), strict=True):
            entry, _, _, precision, rows, _ = record["case"]
            groups[f"{entry}, {precision}, {'up to' if rows <= 128 else 'over'} 128 rows"].append(ratios)
            groups["all"].append(ratios)
    print(f"{'Regret':<36}{'cases':<7}{'before':<22}{'after':<22}after, on unseen weights")
    for name, each in sorted(groups.items()):
        print(
            f"{name:<36}{len(each):<7}"
            + "".join(f"{_summary(column):<22}" for column in zip(*each, strict=True))
        )
    print(*_special_cases(records, after), sep="\n")
    if is_written:
        write(after, Path(cost_table.__file__))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.fit_costs")
    commands = parser.add_subparsers(dest="command", required=True)
    measuring = commands.add_parser("measure", help="time the candidates on this GPU")
    measuring.add_argument("file", type=Path)
    measuring.add_argument("--seconds", type=float, default=300, help="after which no case is begun")
    measuring.add_argument("--first", type=int, default=0, help="the case to begin with")
    fitting = commands.add_parser("fit", help="report the regret before and after a fit")
    fitting.add_argument("files", type=Path, nargs="+")
    fitting.add_argument("--write", action="store_true", help="rewrite gemm_amax/_core/cost_table.py")
    options = parser.parse_args()
    if options.command == "measure":
        measure(options.file, options.seconds, options.first)
    else:
        fit(options.files, options.write)


if __name__ == "__main__":
    main()
