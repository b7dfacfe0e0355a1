"""Blocks of transformers' decoders, with random weights under which their result can be checked."""

import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.contenders import oracle, products
from benchmarks.contenders.operands import MXFP4, Format, encode, randn, rounded
from benchmarks.harness import graphs
from benchmarks.harness.cases import kept
from benchmarks.shapes import Model

FORMAT = MXFP4
FEWEST_BLOCKS = 2
CONTEXT = 127  # tokens before a decoded one. With it, they fill gpt-oss's sliding window.
BIAS_SIZE = 0.25  # beside products of about 1
ROUTER_GAIN = 4.0  # Makes a token's routing weights differ.
# Two runs that round at the same places have errors of about one size, though not the same errors.
NOISE_MULTIPLE = 2
# Beyond this, rounding would hide a fault as large as the noise of four-bit weights.
LARGEST_NOISE = 0.05


@kept
def dense(model: Model, device: torch.device) -> Any:
    """In bfloat16, with no head, and so many blocks that a token's quantized weights exceed L2.

    The weights are numbers of FORMAT, so a quantized copy has the same ones. All blocks together add no more
    to the stream than it holds at first. Otherwise the later ones would amplify the rounding of the first.
    """
    from transformers import AutoConfig, AutoModel

    in_use = products.stored_bytes((*model.attention, *model.mlp * max(model.top, 1)), FORMAT)
    blocks = max(graphs.copies_needed(in_use, device), FEWEST_BLOCKS)
    sizes = {"hidden_size": model.hidden, "intermediate_size": model.inner, "head_dim": model.head_dim}
    sizes |= {"num_attention_heads": model.heads, "num_key_value_heads": model.kv_heads}
    if model.experts:
        sizes |= {"num_local_experts": model.experts, "num_experts_per_tok": model.top}
        sizes |= {"num_experts": model.experts, "moe_intermediate_size": model.inner}
    config = AutoConfig.for_model(model.family, num_hidden_layers=blocks, vocab_size=8, **sizes)
    with device:
        decoder = AutoModel.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
    for name, weight, bias in _projections(decoder):
        adds_to_the_stream = name.endswith(("o_proj", "down_proj"))
        gain = (2 * blocks) ** -0.5 if adds_to_the_stream else 1.0
        weight.copy_(
            encode(randn(*weight.shape, device=device) * gain / weight.shape[-1] ** 0.5, FORMAT).values
        )
        if bias is not None:
            bias.normal_(std=gain * BIAS_SIZE)
        if adds_to_the_stream:  # The first channels are the routers'.
            weight[..., : model.experts, :] = 0
            if bias is not None:
                bias[..., : model.experts] = 0
    for name, parameter in decoder.named_parameters():
        if name.endswith((".router.weight", ".gate.weight")):
            order = torch.randperm(model.experts, device=device)[:, None]
            parameter.zero_().scatter_(1, order, ROUTER_GAIN)
        elif name.endswith(".router.bias"):
            parameter.zero_()
    return decoder


def _projections(decoder: nn.Module) -> Iterator[tuple[str, Tensor, Tensor | None]]:
    """Each one's name, its weight as (..., N, K), and its bias."""
    for name, module in decoder.named_modules():
        if isinstance(module, nn.Linear):
            yield name, module.weight, module.bias
        elif name.endswith(".experts"):
            for part in ("gate_up_proj", "down_proj"):
                weight = module.get_parameter(part)
                yield (
                    part,
                    weight.mT if module.is_transposed else weight,
                    getattr(module, f"{part}_bias", None),
                )


def shallow_copy(module: nn.Module) -> Any:
    """New modules and configs over the same tensors, so that they can be changed in the copy alone."""
    shared = {id(tensor): tensor for tensor in itertools.chain(module.parameters(), module.buffers())}
    return copy.deepcopy(module, shared)


class _Cache:
    """A block's keys and values of the context. It keeps no more, so that every call does the same work."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self._keys, self._values = randn(2, 1, model.kv_heads, CONTEXT, model.head_dim, device=device)

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        return torch.cat([self._keys, keys], dim=2), torch.cat([self._values, values], dim=2)


def run_block(block: nn.Module, x: Tensor, options: dict[str, Any]) -> Tensor:
    return block(x, **options)


class Pass:
    """One token after a context, or a prompt of several, through a decoder's blocks."""

    def __init__(self, model: Model, tokens: int, device: torch.device) -> None:
        self._dense = decoder = dense(model, device)
        self._x = x = randn(1, tokens, model.hidden, device=device)
        # A random router often has a near tie, and a run that takes the other expert is right but far off. So
        # the first channels hold each token's ranking of the experts, in steps far wider than bfloat16's.
        ranks = torch.rand(tokens, model.experts, device=device).argsort(1)
        x[0, :, : model.experts] = 2 * ranks / (model.experts - 1) - 1
        places = torch.arange(tokens, device=device)[None] + (CONTEXT if tokens == 1 else 0)
        shared = {"position_embeddings": decoder.rotary_emb(x, places), "attention_mask": None}
        if tokens > 1 and decoder.config._attn_implementation == "eager":  # The others are causal unasked.
            shared["attention_mask"] = x.new_full((1, 1, tokens, tokens), -torch.inf).triu(1)
        # The keyword differs between releases of transformers 5.
        keywords = inspect.signature(decoder.layers[0].forward).parameters
        cache = "cache" if "cache" in keywords else "past_key_values"
        self._options = [
            shared | {cache: _Cache(model, device) if tokens == 1 else None} for _ in decoder.layers
        ]

    def through(self, blocks: Sequence[nn.Module], run: Callable[..., Tensor] = run_block) -> Tensor:
        x = self._x
        for block, options in zip(blocks, self._options, strict=True):
            x = run(block, x, options)
        return x

    def check(self, activations: Format | None) -> Callable[[Tensor], None]:
        """Against float32. How far the blocks carry their roundings is measured, by a run in bfloat16.

        That run rounds the `activations` too. The one in float32 does not: after a few blocks, no two runs
        round the same values the same way.
        """
        twin = shallow_copy(self._dense)
        twin.set_experts_implementation("eager")
        exact = self.through(twin.layers, lambda block, x, kw: copy.deepcopy(block).float()(x.float(), **kw))
        for name, module in twin.named_modules():
            if activations and (isinstance(module, nn.Linear) or name.endswith(".experts")):
                module.register_forward_pre_hook(functools.partial(_round_input, activations))
        noise = oracle.row_errors(self.through(twin.layers), exact).max().item()
        return functools.partial(oracle.check, exact, bound=NOISE_MULTIPLE * min(noise, LARGEST_NOISE))


def _round_input(format: Format, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    x, *others = inputs
    return rounded(x.flatten(0, -2), format).to(x.dtype).view(x.shape), *others
