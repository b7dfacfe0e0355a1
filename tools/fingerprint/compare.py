"""What differs between two fingerprints, in the part that both cover."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tools.fingerprint.steps import difference

Fingerprint = dict[str, Any]


class Change(NamedTuple):
    """A kernel that one side lacks, or one that has its label on both sides and other code."""

    arch: str
    label: str
    before: dict[str, Any] | None
    after: dict[str, Any] | None

    def __str__(self) -> str:
        sides = [side["facts"] for side in (self.before, self.after) if side]
        verdict = "changed" if len(sides) == 2 else "gone" if self.before else "new"
        values = {name: dict.fromkeys(str(side[name]) for side in sides) for name in sides[0]}
        usual = ("code", "instructions", "registers")
        shown = (
            f"{name} {' -> '.join(each)}" for name, each in values.items() if name in usual or len(each) > 1
        )
        return f"{self.arch} {self.label}: {verdict}: {', '.join(shown)}"


def _unmatched(kernels: dict[str, Any], others: dict[str, Any]) -> list[str]:
    known = [each["facts"] for each in others.values()]
    return [label for label, each in kernels.items() if each["facts"] not in known]


def kernel_changes(a: Fingerprint, b: Fingerprint) -> Iterator[Change]:
    """A side that was taken with `--only` may lack any kernel, since labels need not have stayed."""
    for arch in (arch for arch in a["kernels"] if arch in b["kernels"]):
        before, after = a["kernels"][arch], b["kernels"][arch]
        gone = [label for label in _unmatched(before, after) if not b["only"] or label in after]
        new = [label for label in _unmatched(after, before) if not a["only"] or label in before]
        for label in dict.fromkeys(gone + new):
            yield Change(arch, label, before.get(label), after.get(label))


def count_kernels(a: Fingerprint, b: Fingerprint) -> int:
    return sum(min(len(each), len(b["kernels"].get(arch, ()))) for arch, each in a["kernels"].items())


def shared_plans(a: Fingerprint, b: Fingerprint) -> list[tuple[str, str]]:
    """Each as a GPU and a problem's label."""
    return [
        (gpu, label)
        for gpu, plans in a["plans"].items()
        for label in plans
        if label in b["plans"].get(gpu, ())
    ]


def plan_changes(a: Fingerprint, b: Fingerprint) -> dict[str, list[str]]:
    """A line for each plan that differs, under headings that say in what."""
    codes = [
        {each["facts"]["code"] for kernels in side["kernels"].values() for each in kernels.values()}
        for side in (a, b)
    ]
    changes: dict[str, list[str]] = {}
    for gpu, label in shared_plans(a, b):
        if found := difference(a["plans"][gpu][label], b["plans"][gpu][label], *codes):
            changes.setdefault(f"{gpu} {found[0]}", []).append(f"{label}: {found[1]}")
    return changes
