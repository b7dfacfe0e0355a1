"""Which modules a config's patterns mean, by the model's names for them or by those of its files."""

from typing import Any

from torch import nn

from gemm_amax.hf._config import BlockScaledConfig
from gemm_amax.hf._contents import Contents
from gemm_amax.hf._kept import kept_dense
from gemm_amax.nn import _choose, _joined, _patterns

# Lists that are written for any model call its head so.
_ANY_HEAD = "lm_head"


def choose(model: Any, contents: Contents, config: BlockScaledConfig) -> _choose.Choice:
    """A pattern that matches nothing is a ValueError: what it was meant to keep would be quantized."""
    patterns, spelled = config.modules_to_not_convert or [], _spellings(model, contents)
    # Of parts that this class leaves out, such as a tower beside a language model.
    known = {key.rpartition(".")[0] for bundle in contents.homeless for key in bundle.keys}
    known = known.union(*spelled.values())
    for pattern in patterns:
        if pattern != _ANY_HEAD or config.quantize_head:
            _patterns.require_match("modules_to_not_convert", pattern, known)
    named = [
        module for module in spelled if any(_patterns.matches(each, spelled[module]) for each in patterns)
    ]
    choice = _choose.choose(
        model,
        config.format,
        lambda module, _: module not in named,
        config.quantize_head,
        kept_dense(model),
        spelled,
    )
    choice.settled.update(named)
    _joined.warn_of_two_formats(model, choice.formats)
    return choice


def _spellings(model: Any, contents: Contents) -> dict[nn.Module, set[str]]:
    """With what the files call each module's tensors."""
    spelled = _patterns.spellings(model)
    for name, bundle in contents.bundles.items():
        own = {key.removesuffix(".weight") for key in (name, *bundle.keys)}
        spelled[model.get_submodule(name.rpartition(".")[0])] |= own
    return spelled
