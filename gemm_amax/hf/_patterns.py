"""Which modules `modules_to_not_convert` means, by the model's names for them or by those of its files."""

import difflib
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from transformers.quantizers.quantizers_utils import should_convert_module

from gemm_amax.hf._config import BlockScaledConfig
from gemm_amax.hf._contents import Contents
from gemm_amax.nn._choose import Filter

# Lists that are written for any model call its head so.
_ANY_HEAD = "lm_head"


def as_filter(model: Any, contents: Contents, config: BlockScaledConfig) -> Filter:
    """A pattern that matches nothing is a ValueError: what it was meant to keep would be quantized."""
    patterns = config.modules_to_not_convert or []
    spellings = _spellings(model, contents)
    # Of parts that this class leaves out, such as a tower beside a language model.
    known = {key.rpartition(".")[0] for bundle in contents.homeless for key in bundle.keys}
    known = known.union(*spellings.values())
    for pattern in patterns:
        is_kept_anyway = pattern == _ANY_HEAD and not config.quantize_head
        if pattern.startswith("re:") or not (is_kept_anyway or _matches(pattern, known)):
            raise ValueError(
                f"modules_to_not_convert: {pattern!r} matches no module of the model or of its files"
                + _hint(pattern, known)
            )
    return lambda _, name: not any(_matches(pattern, spellings[name]) for pattern in patterns)


def _spellings(model: Any, contents: Contents) -> dict[str, set[str]]:
    """By module: its name, those of its tensors, and what the files call them."""
    spellings = defaultdict(set, {name: {name} for name, _ in model.named_modules(remove_duplicate=False)})
    for name, bundle in contents.bundles.items():
        spellings[name.rpartition(".")[0]] |= {key.removesuffix(".weight") for key in (name, *bundle.keys)}
    return spellings


def _matches(pattern: str, names: Iterable[str]) -> bool:
    """As transformers does. An ending that names a module with children, such as "mlp", covers them too."""
    return any(f".{pattern}." in f".{name}." or not should_convert_module(name, [pattern]) for name in names)


def _hint(pattern: str, known: Collection[str]) -> str:
    if pattern.startswith("re:"):
        return "; give a regular expression without 're:'"
    endings = {".".join(name.split(".")[-1 - pattern.count(".") :]) for name in known}
    return "".join(f"; did you mean {each!r}?" for each in difflib.get_close_matches(pattern, endings, n=1))
