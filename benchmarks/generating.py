"""transformers' `generate`, and the check of what it gives."""

from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import WrongResultError
from benchmarks.twins import Twin


def greedily(model: Any, prompts: Tensor, new_tokens: int, **options: Any) -> Any:
    return model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=new_tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )


def check(twin: Twin, prompts: Tensor, new_tokens: int, output: Any) -> None:
    """The twin is given the finished sequences, so a near tie between two tokens cannot part the two."""
    found, tokens = torch.stack(output.logits, dim=1), output.sequences[:, prompts.shape[1] :]
    if tokens.shape[1] != new_tokens or not torch.equal(tokens, found.argmax(-1)):
        raise WrongResultError(f"expected the likeliest token at each of {new_tokens} steps")
    twin.reference(output.sequences[:, :-1], new_tokens).check(found)
