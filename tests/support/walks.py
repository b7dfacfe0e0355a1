"""The inputs of each linear layer, by its name: from plain calls of a model, and from a walk through it."""

import contextlib

from torch import nn

from gemm_amax._calibrate import blocks
from gemm_amax._calibrate.batches import evaluating
from gemm_amax._calibrate.walk import walk


@contextlib.contextmanager
def _recording(model, part, seen):
    names = {module: name for name, module in model.named_modules() if isinstance(module, nn.Linear)}

    def record(module, forward, args, kwargs):
        seen.setdefault(names[module], []).append(args[0].clone())
        return forward(*args, **kwargs)

    with blocks.intercepted(names.keys() & set(part.modules()), record):
        yield


def plain_inputs(model, data):
    with evaluating(model), _recording(model, model, seen := {}):
        for batch in data:
            batch.run(model)
    return seen


def walked_inputs(model, data):
    seen = {}
    with evaluating(model):
        list(walk(model, blocks.find(model), data, lambda block, _: _recording(model, block, seen)))
    return seen
