"""transformers' Llama and gpt-oss, with random weights under which their logits can be checked."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

BIAS_SIZE = 0.25  # beside products of about 1
ROUTER_GAIN = 4.0  # Makes a token's routing weights differ.


@torch.no_grad()
def build(options: Mapping[str, Any], device: torch.device) -> Any:
    """In bfloat16, from a `model_type` and its config's options.

    All layers together add no more to the residual stream than the embedding does. If the first layers
    outweighed it, the later ones would amplify their rounding until it hid any fault.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**options, eos_token_id=None)  # No sequence ends early.
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.get_input_embeddings().weight.normal_()
    for name, weight, bias in _projections(model):
        gain = (2 * config.num_hidden_layers) ** -0.5 if _adds_to_the_stream(name) else 1.0
        weight.normal_(std=gain * weight.shape[-1] ** -0.5)
        if bias is not None:
            bias.normal_(std=gain * BIAS_SIZE)
    if config.model_type == "gpt_oss":
        _steady_the_routers(model, config.num_local_experts)
    return model


def _projections(model: nn.Module) -> Iterator[tuple[str, Tensor, Tensor | None]]:
    """Each one's name, its weight as (..., N, K), and its bias."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            yield name, module.weight, module.bias
        elif name.endswith(".experts"):
            for part in ("gate_up_proj", "down_proj"):
                yield part, module.get_parameter(part).mT, module.get_parameter(f"{part}_bias")


def _adds_to_the_stream(name: str) -> bool:
    return name.endswith(("o_proj", "down_proj"))


def _steady_the_routers(model: Any, experts: int) -> None:
    """Makes the choice of experts uniform, and leaves rounding no way to change it.

    A random router often has a near tie, and a run that takes the other expert is right but far off. So the
    stream's first channels hold each token's ranking of the experts, in steps far wider than bfloat16's. No
    layer adds to them, even quantized, and a norm only scales them. Each router reads them in its own order.
    """
    embedding = model.get_input_embeddings().weight
    ranks = torch.rand(len(embedding), experts, device=embedding.device).argsort(1)
    embedding[:, :experts] = 2 * ranks / (experts - 1) - 1
    for name, weight, bias in _projections(model):
        if _adds_to_the_stream(name):
            weight[..., :experts, :] = 0
            if bias is not None:
                bias[..., :experts] = 0
    for layer in model.model.layers:
        router = layer.mlp.router
        router.bias.zero_()
        router.weight.zero_().scatter_(1, torch.randperm(experts, device=ranks.device)[:, None], ROUTER_GAIN)
