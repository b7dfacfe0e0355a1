"""A step of LoRA on attention and experts, by peft and transformers, with gradient checkpointing and AdamW.

The model has gpt-oss-20b's depth and vocabulary. Its blocks take turns with two sets of frozen weights,
each far larger than L2, so that all contenders fit on one card. Memory counts each block's as its own.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.contenders import decoders, oracle
from benchmarks.contenders.operands import randn
from benchmarks.harness.cases import kept
from benchmarks.shapes import Model
from gemm_amax.nn import quantize_model

BLOCKS, VOCABULARY, RANK = 24, 201088, 8
TARGETS = {
    "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
}
Parts = tuple[str, ...]  # how the names of the quantized modules end
DENSE, AS_SHIPPED, WITH_ATTENTION = (), (".experts",), (".experts", "_proj")
DAMPING = 2**-3  # of what a block adds to the stream, which was sized for two. Such a factor rounds nothing.
B_SIZE = 0.02  # A B of zeros, as training starts with, would give A no gradient.
BOUND = decoders.NOISE_MULTIPLE * decoders.LARGEST_NOISE


def _adds_to_the_stream(name: str) -> bool:
    """peft's wrapper of `down_proj` is the outer one."""
    return any(part in name for part in ("o_proj", "down_proj", "experts.lora_B"))


def _language_model(model: Model, device: torch.device, quantized: Parts) -> Any:
    from transformers import AutoModelForCausalLM

    decoder = copy.deepcopy(decoders.dense(model, device))
    for name, parameter in decoder.named_parameters():
        parameter.mul_(DAMPING if _adds_to_the_stream(name) else 1)
    if quantized:
        quantize_model(decoder, decoders.FORMAT.key, filter_fn=lambda _, name: name.endswith(quantized))

    config = copy.deepcopy(decoder.config)
    config.num_hidden_layers, config.layer_types = BLOCKS, config.layer_types[:2] * (BLOCKS // 2)
    config.vocab_size, config.use_cache = VOCABULARY, False
    with torch.device("meta"):
        whole = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    whole.model.layers = nn.ModuleList(
        decoders.shallow_copy(decoder.layers[nth % 2]) for nth in range(BLOCKS)
    )
    whole.model.norm, whole.model.rotary_emb = decoder.norm, decoder.rotary_emb
    whole.model.embed_tokens.weight, whole.lm_head.weight = _ends(model, device)
    return whole


@kept
def _ends(model: Model, device: torch.device) -> tuple[nn.Parameter, nn.Parameter]:
    """The embedding and the head. As in `decoders.Pass`, a token's first channels rank the experts."""
    embedding, head = (randn(VOCABULARY, model.hidden, device=device) for _ in range(2))
    ranks = torch.rand(VOCABULARY, model.experts, device=device).argsort(1)
    embedding[:, : model.experts] = 2 * ranks / (model.experts - 1) - 1
    return nn.Parameter(embedding, False), nn.Parameter(head.div_(model.hidden**0.5), False)


class Step:
    """Its learning rate is zero, so that every call does the same work and has the same result."""

    def __init__(self, model: Model, tokens: int, device: torch.device, quantized: Parts) -> None:
        import peft

        whole = _language_model(model, device, quantized)
        whole.gradient_checkpointing_enable({"use_reentrant": False})
        self._model = peft.get_peft_model(whole, peft.LoraConfig(r=RANK, **TARGETS)).train()
        self._factors = {name: each for name, each in self._model.named_parameters() if each.requires_grad}
        generator = torch.Generator().manual_seed(0)
        for name, factor in self._factors.items():
            size = B_SIZE if "lora_B" in name else factor.shape[1] ** -0.5
            factor.copy_(size * torch.randn(factor.shape, generator=generator))
            if "lora_B" in name and _adds_to_the_stream(name):
                factor[: model.experts] = 0  # the routers' channels
        self._optimizer = torch.optim.AdamW(self._factors.values(), lr=0.0)
        self._tokens = torch.randint(VOCABULARY, (1, tokens), generator=generator).to(device)

    @torch.enable_grad()
    def __call__(self) -> list[Any]:
        """It returns the factors' gradients."""
        self._optimizer.zero_grad()
        self._model(self._tokens, labels=self._tokens).loss.backward()
        self._optimizer.step()
        return [factor.grad for factor in self._factors.values()]

    def held_bytes(self) -> int:
        """Between two steps: the weights, the factors with their gradients, and the optimizer's state."""
        states = [part for state in self._optimizer.state.values() for part in state.values()]
        grads: list[Any] = [factor.grad for factor in self._factors.values()]
        return sum(part.nbytes for part in (*self._model.state_dict().values(), *grads, *states))


@kept
def dense_gradients(model: Model, tokens: int, device: torch.device) -> list[Tensor]:
    return Step(model, tokens, device, DENSE)()


def check(expected: list[Tensor], grads: list[Tensor]) -> None:
    pairs = zip(grads, expected, strict=True)
    errors = torch.cat([oracle.row_errors(found.view(1, -1), right.view(1, -1)) for found, right in pairs])
    oracle.require_small("a factor's gradient", errors.max().item(), BOUND)
