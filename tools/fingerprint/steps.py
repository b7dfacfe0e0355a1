"""How the steps of one problem differ between two fingerprints."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

Steps = list[dict[str, Any]]


def _title(step: dict[str, Any]) -> str:
    return next(
        (step[key] for key in ("left_out", "torch", "refused", "label") if key in step), next(iter(step))
    )


def _comparable(steps: Steps) -> Steps:
    """Without labels, and with the unnamed buffers numbered as these steps come to them."""
    numbers: dict[str, int] = {}
    text = json.dumps([{key: value for key, value in step.items() if key != "label"} for step in steps])
    return json.loads(re.sub(r"#\d+", lambda found: f"#{numbers.setdefault(found[0], len(numbers))}", text))


def _fields(path: str, a: Any, b: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        for key in a:
            yield from _fields(f"{path}.{key}" if path else key, a[key], b[key])
    elif path == "parameters" and len(a) == len(b):
        for index, pair in enumerate(zip(a, b, strict=True)):
            yield from _fields(f"{path}[{index}]", *pair)
    elif a != b:
        yield path, a, b


def _may_be(step: dict[str, Any], other: dict[str, Any], built: Collection[str]) -> bool:
    """Whether `step` launches a kernel that its side left out, which `other` may launch too."""
    return "left_out" in step and ("left_out" in other or ("code" in other and other["code"] not in built))


def difference(
    a: Steps, b: Steps, a_codes: Collection[str], b_codes: Collection[str]
) -> tuple[str, str] | None:
    """The first step that differs: a heading that like differences share, and the values."""
    pairs = [
        (x, y) for x, y in zip(a, b, strict=False) if not (_may_be(x, y, a_codes) or _may_be(y, x, b_codes))
    ]
    if len(a) != len(b) or any(x.keys() != y.keys() for x, y in pairs):
        return "other steps", " -> ".join(", ".join(map(_title, side[:8])) for side in (a, b))
    before, after = (_comparable([pair[side] for pair in pairs]) for side in (0, 1))
    for pair, x, y in zip(pairs, before, after, strict=True):
        if x != y:
            fields, titles = list(_fields("", x, y)), " -> ".join(dict.fromkeys(map(_title, pair)))
            values = "; ".join(f"{path} {old} -> {new}" for path, old, new in fields[:4])
            return f"{titles}: {', '.join(dict.fromkeys(path.split('[')[0] for path, *_ in fields))}", values
    return None
