"""Run sentryward on a launch."""

import json
from pathlib import Path
from typing import NamedTuple

import sentryward  # type: ignore[import-untyped]

from tools.proof.binding import binding
from tools.proof.case import Case
from tools.proof.kernel_input import kernel_input
from tools.proof.launch import Launch
from tools.proof.respell import respell

TIMEOUT_SECONDS = 300


class Verdict(NamedTuple):
    """`result` is "verified" if all three `checks` passed, and "race_free" if C was not asked about."""

    result: str
    checks: dict[str, str]
    diagnostics: list[dict]
    warnings: list[dict]


def verify(case: Case, launch: Launch, folder: Path, with_c: bool = True) -> Verdict:
    """What sentryward read, and its whole report, are left in `folder`."""

    def write(name: str, content: str | dict) -> Path:
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content, indent=1))
        return folder / name

    report = sentryward.verify(
        write("respelled.ptx", respell(launch.ptx, case.output)),
        input=write("input.json", kernel_input(launch, case.table)),
        reference=Path(__file__).with_name("reference.py") if with_c else None,
        reference_binding=write("reference_binding.json", binding(case)) if with_c else None,
        timeout_seconds=TIMEOUT_SECONDS,
    )
    write("report.json", report)
    return Verdict(report["result"], report["checks"], report["diagnostics"], report.get("warnings", []))
