"""Results as Markdown and JSON: for each class of cases, a contender's speed over each rival's."""

import dataclasses
import datetime
import importlib.metadata
import json
import platform
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch

from benchmarks.harness.bench import Outcome

BASELINE = "the baseline, "
PACKAGES = ("apache-tvm-ffi", "triton", "transformers", "torchao", "humming-kernels", "deepspeed")


@dataclasses.dataclass(frozen=True)
class Result:
    kind: str
    model: str
    size: int
    outcomes: Sequence[Outcome]
    seconds: float


@dataclasses.dataclass(frozen=True)
class Pair:
    """A contender and a rival that were timed in the same case."""

    result: Result
    ours: Outcome
    rival: Outcome

    @property
    def speed(self) -> float:
        return statistics.median(self.rival.samples_us) / statistics.median(self.ours.samples_us)


@dataclasses.dataclass(frozen=True)
class Summary:
    """Times, speeds and memory are geometric means."""

    kind: str
    contender: str
    cases: int
    microseconds: float
    speed: float
    worst: float
    worst_case: str
    memory: float | None
    """Over the rival's."""


def describe_machine(device: torch.device) -> dict[str, str]:
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    torch.zeros(1, device=device)  # Starts the context, before any suite's time does.
    versions = {"Python": platform.python_version(), "torch": str(torch.__version__)}
    for package in PACKAGES:
        for found in importlib.metadata.distributions(name=package):
            versions.setdefault(package, found.version)
    return {"card": card, "date": datetime.date.today().isoformat(), **versions}


def _pairs(results: Sequence[Result]) -> Iterator[Pair]:
    for result in results:
        timed = {outcome.contender: outcome for outcome in result.outcomes if outcome.samples_us}
        for ours in timed.values():
            yield from (Pair(result, ours, timed[name]) for name in ours.rivals if name in timed)


def _summary(kind: str, contender: str, pairs: Sequence[Pair]) -> Summary:
    worst = min(pairs, key=lambda pair: pair.speed)
    held = [(pair.ours.memory_bytes, pair.rival.memory_bytes) for pair in pairs]
    memory = [ours / theirs for ours, theirs in held if ours and theirs]
    return Summary(
        kind,
        contender,
        len(pairs),
        statistics.geometric_mean(statistics.median(pair.ours.samples_us) for pair in pairs),
        statistics.geometric_mean(pair.speed for pair in pairs),
        worst.speed,
        f"{worst.result.model} at {worst.result.size}",
        statistics.geometric_mean(memory) if len(memory) == len(pairs) else None,
    )


def summarize(results: Sequence[Result]) -> dict[str, list[Summary]]:
    """A table for each rival. The baseline's is last, and ends with a row for the whole suite."""
    groups: dict[str, dict[tuple[str, str], list[Pair]]] = defaultdict(lambda: defaultdict(list))
    for pair in _pairs(results):
        groups[pair.rival.contender.partition(",")[0]][pair.result.kind, pair.ours.contender].append(pair)
    label = BASELINE.partition(",")[0]
    if rows := groups.pop(label, None):
        groups[label] = {**rows, ("The whole suite", "all"): [p for pairs in rows.values() for p in pairs]}
    return {rival: [_summary(*key, pairs) for key, pairs in rows.items()] for rival, rows in groups.items()}


def _table(rival: str, rows: Sequence[Summary]) -> str:
    has_memory = all(row.memory for row in rows)
    lines = [
        f"| Class | Contender | Cases | µs | Speed over {rival} | Worst | Worst case |"
        + has_memory * " Memory |",
        "|---|---|--:|--:|--:|--:|---|" + has_memory * "--:|",
    ]
    for row in rows:
        time = f"{row.microseconds:.{1 if row.microseconds < 100 else 0}f}"
        cells = [row.kind, row.contender, row.cases, time, f"{row.speed:.2f}", f"{row.worst:.2f}"]
        cells += [row.worst_case, f"{row.memory:.2f}"] if has_memory else [row.worst_case]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def _spread(samples: Sequence[float]) -> float:
    lower, median, upper = statistics.quantiles(samples, method="inclusive")
    return (upper - lower) / median


def _remarks(results: Sequence[Result], card: str) -> Iterator[str]:
    outcomes = [(result.kind, outcome) for result in results for outcome in result.outcomes]
    if spreads := [_spread(outcome.samples_us) for _, outcome in outcomes if outcome.samples_us]:
        typical, most = statistics.median(spreads), max(spreads)
        yield f"On an {card}, the interquartile range was typically {typical:.1%}, and at most {most:.0%}."
    faults = Counter((kind, each.contender, each.fault) for kind, each in outcomes if each.fault)
    if lines := [f"- {kind}: {name}, in {n} case(s): {fault}" for (kind, name, fault), n in faults.items()]:
        yield "\n".join(["Not timed:", "", *lines])


class Report:
    """results.md and results.json have the tables so far, and cases.jsonl has every sample."""

    def __init__(self, folder: Path, machine: Mapping[str, str]) -> None:
        self._folder, self._machine = folder, machine
        self._results: dict[str, list[Result]] = defaultdict(list)
        self._summaries: dict[str, object] = {}
        self.texts: dict[str, str] = {}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "cases.jsonl").write_text("")

    def add(self, suite: str, title: str, result: Result) -> None:
        """Writes all three, so that a run that is killed loses one case at most."""
        with (self._folder / "cases.jsonl").open("a") as file:
            print(json.dumps({"suite": suite, **dataclasses.asdict(result)}), file=file)
        results = self._results[suite]
        results.append(result)
        self._summaries[suite] = tables = summarize(results)
        parts = [f"## `{suite}`", title, *(_table(rival, rows) for rival, rows in tables.items())]
        self.texts[suite] = "\n\n".join([*parts, *_remarks(results, self._machine["card"])]) + "\n"
        heading = ", ".join(f"{key} {value}" for key, value in self._machine.items()) + "\n"
        (self._folder / "results.md").write_text("\n".join([heading, *self.texts.values()]), encoding="utf-8")
        content = {"machine": self._machine, "suites": self._summaries}
        (self._folder / "results.json").write_text(json.dumps(content, indent=1, default=dataclasses.asdict))
