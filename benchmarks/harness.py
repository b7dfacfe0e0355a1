"""What a suite is made of, and the rule for running it: nothing is timed until it has been checked."""

import statistics
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from benchmarks.timing import Call, Timer

CHECKED_CALLS = 2  # The first compiles and fills caches. The second takes the path that is timed.


class WrongResultError(Exception):
    """Raised by a check."""


@dataclass(frozen=True)
class Contender:
    name: str
    run: Call
    check: Callable[[Any], None]
    """Takes what `run` returns, and raises WrongResultError if that is wrong."""
    peak_bytes: Callable[[], int] | None = None
    """Measures its memory, once it has been checked and timed."""


@dataclass(frozen=True)
class Absent:
    """A peer that this machine lacks."""

    name: str
    reason: str


@dataclass(frozen=True)
class Case:
    name: str
    contenders: Sequence[Contender | Absent]
    m: int | None = None
    """Set in a sweep, whose cases of one name differ in M alone."""


@dataclass(frozen=True)
class Suite:
    name: str
    title: str
    cases: Callable[[torch.device], Iterable[Case]]
    timer: Timer
    baselines: Sequence[str]
    """The contenders that speeds are relative to. The plot uses the first."""
    no_grad: bool = False
    """Checks and timing run inside one `torch.no_grad()`, so that no call pays for entering it."""
    sweeps_every_contender: bool = False
    """A sweep's report then has a table for each case. Otherwise it shows the first contender alone."""


@dataclass(frozen=True)
class Row:
    """The outcome for one contender in one case."""

    case: str
    contender: str
    status: Literal["timed", "absent", "refused"]
    reason: str = ""
    samples: int = 0
    median_us: float | None = None
    spread: float | None = None
    """The interquartile range over the median."""
    speedup: Mapping[str, float] = field(default_factory=dict)
    """Each baseline's median over this one: above 1 is faster."""
    m: int | None = None
    peak_bytes: int | None = None


def run_case(case: Case, suite: Suite) -> list[Row]:
    with torch.set_grad_enabled(not suite.no_grad):
        return _check_and_time(case, suite)


def _check_and_time(case: Case, suite: Suite) -> list[Row]:
    rows: dict[str, Row] = {}
    checked: dict[str, Contender] = {}
    for contender in case.contenders:
        if isinstance(contender, Absent):
            rows[contender.name] = Row(case.name, contender.name, "absent", contender.reason)
        elif fault := _find_fault(contender):
            rows[contender.name] = Row(case.name, contender.name, "refused", fault)
        else:
            checked[contender.name] = contender

    times = suite.timer({name: contender.run for name, contender in checked.items()})
    medians = {name: statistics.median(samples) for name, samples in times.items()}
    for name, median in medians.items():
        lower, _, upper = statistics.quantiles(times[name], method="inclusive")
        measure = checked[name].peak_bytes
        rows[name] = Row(
            case.name,
            name,
            "timed",
            samples=len(times[name]),
            median_us=median,
            spread=(upper - lower) / median,
            speedup={base: medians[base] / median for base in suite.baselines if base in medians},
            peak_bytes=measure() if measure else None,
        )
    return [replace(rows[contender.name], m=case.m) for contender in case.contenders]


def _find_fault(contender: Contender) -> str | None:
    try:
        for _ in range(CHECKED_CALLS):
            contender.check(contender.run())
    except WrongResultError as error:
        return str(error)
    except Exception as error:  # One broken contender must not cost the figures of the others.
        traceback.print_exc()
        return f"{type(error).__name__}: {error}"
    return None
