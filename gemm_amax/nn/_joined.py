"""Projections that a serving engine may join into one matrix, such as q, k and v.

An engine keeps one NVFP4 global scale for the joined matrix, so its parts must agree on that. It joins only
layers that read the same input, and those are siblings with the same `in_features`. So no list of models is
needed. A sibling that is taken for one by mistake loses nothing: block scales span 2¹⁴, and make up for it.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

from torch import Tensor, nn

from gemm_amax.nn import _dense
from gemm_amax.nn._checks import largest

# These read what their siblings have computed. One that is missing here only shares a scale needlessly.
_LAST_PROJECTION = re.compile(r"(o|out|down|c)_(proj|lin)|o|wo|w2|fc2|out|output|dense|proj")
# Under a global scale this much too large, a weight's block scales still have a range of 28 in normal E4M3.
_WIDEST_RATIO = 2**10


def joined_sets(model: nn.Module) -> list[list[str]]:
    """The names of linear layers, dense or ours, in sets of two or more."""
    sets: dict[tuple[str, int], list[str]] = defaultdict(list)
    for parent, module in model.named_modules():
        if isinstance(module, nn.Sequential | nn.ModuleList):  # chains, where each has its own input
            continue
        for child, layer in module.named_children():
            name = f"{parent}.{child}".removeprefix(".")
            while hasattr(layer, "base_layer"):  # a peft adapter
                name, layer = f"{name}.base_layer", layer.get_submodule("base_layer")
            if (inputs := _dense.in_features(layer)) and not _LAST_PROJECTION.fullmatch(child):
                sets[parent, inputs].append(name)
    return [names for names in sets.values() if len(names) > 1]


def warn_of_two_formats(model: nn.Module, formats: Mapping[nn.Module, str]) -> None:
    for joined in joined_sets(model):
        names = {formats[layer]: name for name in joined if (layer := model.get_submodule(name)) in formats}
        if len(names) > 1:
            listed = " and ".join(f"{name} is {format}" for format, name in names.items())
            advice = "Engines join these layers, and need one format for them to open the saved model"
            return warnings.warn(f"format: {listed}. {advice}", stacklevel=3)


def shared_amax(model: nn.Module, names: Collection[str], read: Callable[[str], Tensor]) -> dict[str, float]:
    """For those of `names` that are joined, the largest value in their set. `read` gives a layer's weight.

    A weight far smaller than the others keeps its own scale, and no engine is then offered the model.
    """
    shared: dict[str, float] = {}
    for joined in joined_sets(model):
        own = {name: largest(f"{name}.weight", read(name)) for name in joined if name in names}
        top = max(own.values(), default=0)
        shared |= {name: top for name, each in own.items() if not 0 < each < top / _WIDEST_RATIO}
    return shared
