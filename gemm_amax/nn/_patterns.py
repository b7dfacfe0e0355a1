"""Patterns for modules: names, their endings, or regular expressions for their beginnings."""

import difflib
import functools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import nn

from api_base import checks
from gemm_amax._api.arguments import check_options

Formats = str | Mapping[str, str | None]


def check_formats(format: Any, activations: str | None, precision: str) -> list[str]:
    """Returns the formats that it names."""
    named = [format]
    if isinstance(format, Mapping):
        checks.require(all(isinstance(key, str) for key in format), "format", "names as keys", list(format))
        check_syntax("format", format)
        named = [each for each in format.values() if each is not None]
        checks.require(bool(named), "format", "a format for at least one pattern", dict(format))
    for each in named:
        check_options(each, activations, precision)
    return list(dict.fromkeys(named))


def check_syntax(argument: str, patterns: Iterable[str]) -> None:
    for pattern in patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"{argument}: {pattern!r} is no regular expression ({error})") from None


@functools.cache  # `re` keeps 512, and a large model has more layers
def _beginning(pattern: str) -> re.Pattern[str]:
    """It must stop at a dot, or "layers.1" would take "layers.10" too."""
    return re.compile(rf"(?:{pattern})(\.|$|(?<=\.))")


def matches(pattern: str, names: Iterable[str]) -> bool:
    """An ending that names a module with children, such as "mlp", covers them too."""
    return any(
        name.endswith(pattern) or f".{pattern}." in f".{name}." or _beginning(pattern).match(name)
        for name in names
    )


def require_match(argument: str, pattern: str, known: Collection[str]) -> None:
    if pattern.startswith("re:"):
        hint = "; give a regular expression without 're:'"
    elif pattern in known or matches(pattern, known):
        return
    else:
        endings = {".".join(name.split(".")[-1 - pattern.count(".") :]) for name in known}
        hint = "".join(f"; did you mean {each!r}?" for each in difflib.get_close_matches(pattern, endings, 1))
    raise ValueError(f"{argument}: {pattern!r} matches no module of the model or of its files{hint}")


def spellings(model: nn.Module) -> dict[nn.Module, set[str]]:
    """Each module's names, and those of its parameters, which is how experts name their projections."""
    found: dict[nn.Module, set[str]] = {module: set() for module in model.modules()}
    for name, module in model.named_modules(remove_duplicate=False):
        own = (key.removesuffix(".weight") for key, _ in module.named_parameters(name, recurse=False))
        found[module] |= {name, *own}
    return found


def assign(
    format: Formats, spelled: Mapping[nn.Module, set[str]], layers: Collection[nn.Module]
) -> dict[nn.Module, str]:
    """The modules that have a format. `layers` are those that can take one.

    A module's whole name comes before any other pattern, and then the first that matches.
    """
    if isinstance(format, str):
        return dict.fromkeys(spelled, format)
    deciding = {}
    for module, names in spelled.items():
        found = [each for each in format if each in names] or [
            each for each in format if matches(each, names)
        ]
        if found:
            deciding[module] = found[0]
    used = {deciding.get(layer) for layer in layers}
    for pattern in (each for each in format if each not in used):
        require_match("format", pattern, set().union(*spelled.values()))
        if any(matches(pattern, spelled[layer]) for layer in layers):
            raise ValueError(
                f"format: other patterns take every layer that {pattern!r} matches. Put it first"
            )
        if format[pattern]:
            raise ValueError(
                f"format: {pattern!r} matches no layer that can be quantized. A head needs "
                "quantize_head=True, and tied weights and routers stay dense"
            )
    return {module: each for module, pattern in deciding.items() if (each := format[pattern])}
