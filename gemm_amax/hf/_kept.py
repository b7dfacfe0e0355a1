"""The modules of transformers' models that stay dense, however a model is quantized."""

import re
from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedModel


def kept_dense(model: nn.Module) -> Iterator[nn.Module]:
    """What a model keeps in float32, and its ties, which a model that is still loading has not yet made."""
    for each in model.modules():
        if isinstance(each, PreTrainedModel):
            ties = getattr(each, "all_tied_weights_keys", {})
            tied = {key.rpartition(".")[0] for pair in ties.items() for key in pair}
            in_float32 = list(each._get_dtype_plan(each.dtype))
            for name, module in each.named_modules():
                if name in tied or any(re.search(pattern, name) for pattern in in_float32):
                    yield module
