"""Time every candidate and schedule that might win, on the models' shapes."""

import functools
import itertools
import json
import math
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from api_base.device import Device
from benchmarks import shapes
from gemm_amax import BlockScaledTensor, Gated, _routes, gemm, grouped_gemm, quantize
from gemm_amax._api.linear import Linear
from gemm_amax._api.quantizers import part_shapes
from gemm_amax._core.plan import InPyTorch, Plan
from gemm_amax._core.problem import Amax, Buffers, GemmProblem
from gemm_amax._core.route import LIBRARY, Untimed
from gemm_amax.fp8_gemm import matmul_fp8
from gemm_amax_kernels.config.formats import FORMATS

ROWS = (1, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096)
DENSE = list(dict.fromkeys(shape for model in shapes.DENSE for shape in model.projections))
MIXTURES = [(model.top, (model.experts, *shape)) for model in shapes.MIXTURES for shape in model.mlp]
POOL_BYTES = 2**32  # from which all weights are cut
# A contender's estimate is within so many times the least. Of each candidate, only the best few are.
_CLOSE, _SCHEDULES, _LONGEST = 1.7, 3, 2000
_REPLAYS, _FLUSHED_BYTES = 3, 2**28
Record = dict[str, Any]


class Case(NamedTuple):
    entry: str
    a: str | None  # a format, which a layer quantizes to by itself
    b: str
    precision: str
    rows: int
    shape: tuple[int, ...]


def cases() -> list[Case]:
    """In a fixed random order, so that a run that ends early has seen some of everything."""
    plain: list[Any] = [(None, format, "exact") for format in ("nvfp4", "mxfp4", "fp8_block", "mxfp8")]
    fast: list[Any] = [("mxfp8", format, "fast") for format in ("mxfp4", "mxfp8")]
    fast.append(("fp8_block", "fp8_block", "fast"))
    stored = [(format, format, "exact") for format in ("nvfp4", "mxfp8")]
    entries = {"layer": plain + fast, "gemm": stored + fast, "gated": fast[:1], "matmul_fp8": plain[-1:]}
    dense = [
        Case(entry, a, b, precision, rows, shape)
        for entry, kinds in entries.items()
        for (a, b, precision), rows, shape in itertools.product(kinds, ROWS, DENSE)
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
        self.wide_scales = pool(POOL_BYTES // 16).fill_(0x3B)  # all alike, as those of 128 rows are

    def tensor(self, format: str, shape: Sequence[int]) -> BlockScaledTensor:
        stored, (scale_bytes,), _ = part_shapes(shape, FORMATS[format])
        elements = self.elements[: math.prod(stored)].view(stored)
        scales = self.wide_scales if format == "fp8_block" else self.scales
        return BlockScaledTensor(elements, scales[:scale_bytes], None, format, shape[-1])

    def another(self, given: Buffers, index: int) -> Buffers:
        """With a weight that lies further on. Plans take only addresses."""

        def moved(part: torch.Tensor, pool: torch.Tensor) -> torch.Tensor:
            return pool[index * part.nbytes % (len(pool) - part.nbytes) // 1024 * 1024 :]

        pool = self.wide_scales if given.sfb.data_ptr() == self.wide_scales.data_ptr() else self.scales
        scales = moved(given.sfb, pool) if given.sfb.dtype == torch.uint8 else given.sfb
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
