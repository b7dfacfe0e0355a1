"""How far one model's predictions are from another's."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from api_base import checks
from gemm_amax._calibrate import blocks
from gemm_amax._calibrate.batches import Batch, Batches, evaluating, read

_ROWS = 128  # of logits at a time, in float32


@dataclass(frozen=True)
class Comparison:
    """`kl` is the mean of KL(reference ‖ model) in nats, and `agreement` the share of equal top tokens.

    The perplexities are None unless the model predicts each token from those before it.
    """

    kl: float
    agreement: float
    perplexity: float | None
    reference_perplexity: float | None


def compare_models(reference: nn.Module, model: nn.Module, batches: Batches) -> Comparison:
    """Run both on `batches`: token tensors, or dicts of their keywords. Padding does not count.

    If the batches are on a GPU and a model is not, each of its blocks goes there for each call.
    """
    for name, each in (("reference", reference), ("model", model)):
        checks.require(isinstance(each, nn.Module), name, "an nn.Module", type(each).__name__)
    data, distances, surprises = read("batches", batches), [], []
    with evaluating(reference), evaluating(model):
        for batch in tqdm(data, "Comparing", unit="batch", disable=None):
            expected, got = (_logits(each, batch) for each in (reference, model))
            shape = tuple(expected.shape)
            checks.require(got.shape == shape, "model", f"the reference's logits, {shape}", tuple(got.shape))
            rows = [each.reshape(-1, shape[-1]).to(got.device) for each in (expected, got)]
            is_real = batch.real_rows(rows[0])
            distances.append(_by_rows(_distances, *rows)[is_real].cpu())
            if _is_causal(model) and (tokens := batch.tokens) is not None and tokens.shape == shape[:-1]:
                has_next = is_real.view_as(tokens) & is_real.view_as(tokens).roll(-1, -1)
                has_next[..., -1] = False
                targets = tokens.roll(-1, -1).flatten().to(got.device, torch.int64)
                surprises.append(_by_rows(_surprises, *rows, targets)[has_next.flatten()].cpu())
    kl, agreement = torch.cat(distances).double().mean(0).tolist()
    theirs, ours = torch.cat(surprises).double().mean(0).exp().tolist() if surprises else (None, None)
    return Comparison(kl, agreement, ours, theirs)


def _is_causal(model: Any) -> bool:
    """Only transformers' models can say that they are not."""
    return not hasattr(model, "can_generate") or (
        model.can_generate() and not model.config.is_encoder_decoder
    )


def _logits(model: nn.Module, batch: Batch) -> Tensor:
    with blocks.intercepted(blocks.find(model), functools.partial(blocks.call_on, batch.device)):
        return batch.logits(model)


def _by_rows(function: Any, *tensors: Tensor) -> Tensor:
    parts = zip(*(each.split(_ROWS) for each in tensors), strict=True)
    return torch.cat([torch.stack(function(*part), -1) for part in parts])


def _distances(expected: Tensor, got: Tensor) -> list[Tensor]:
    p, q = (each.log_softmax(-1, dtype=torch.float32) for each in (expected, got))
    kl = (p.exp() * (p - q)).masked_fill_(p.isneginf(), 0).sum(-1)
    return [kl, (expected.argmax(-1) == got.argmax(-1)).float()]


def _surprises(expected: Tensor, got: Tensor, targets: Tensor) -> list[Tensor]:
    return [nn.functional.cross_entropy(each.float(), targets, reduction="none") for each in (expected, got)]
