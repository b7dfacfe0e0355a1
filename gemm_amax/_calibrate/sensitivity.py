"""How much an error in each weight adds to the KL divergence of a model's predictions.

To second order, an error Δ adds half the mean of (g · Δ)², where g is the gradient of the log-likelihood of
labels that the model itself would draw. The rows' errors are independent, so their terms are squared apart,
which takes most of the noise out of one draw. A row's g · Δ is the gradient of a factor on its Δ, at zero.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from tqdm.auto import tqdm

from gemm_amax._calibrate import blocks
from gemm_amax._calibrate.batches import Batch, evaluating

# Adds each row's error, times its factor, to a layer's weights. It is undone when the block's visit ends.
Perturb = Callable[[nn.Module, list[Tensor]], None]


def measure(
    model: nn.Module, factors: Mapping[nn.Module, list[Tensor]], perturb: Perturb, batches: list[Batch]
) -> dict[nn.Module, float]:
    """In proportion to what each layer adds. `factors` are zeros that require grad, one for each row."""
    sums, generator = dict.fromkeys(factors, 0.0), torch.Generator().manual_seed(0)
    owners, inputs = zip(*((layer, each) for layer, own in factors.items() for each in own), strict=True)

    def recomputed(block: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        """So the device holds one block's weights and activations in the backward pass too."""

        def perturbed(*args: Any, **kwargs: Any) -> Any:
            for layer in filter(factors.__contains__, block.modules()):
                perturb(layer, factors[layer])
            return forward(*args, **kwargs)

        call = (batches[0].device, block, perturbed, args, kwargs)
        return checkpoint(blocks.call_on, *call, use_reentrant=False, preserve_rng_state=False)

    with evaluating(model), torch.enable_grad(), blocks.intercepted(blocks.find(model, factors), recomputed):
        for batch in tqdm(batches, "Measuring sensitivity", unit="batch", disable=None):
            logs = batch.logits(model).flatten(0, -2).log_softmax(-1, dtype=torch.float32)
            # Through log_softmax, this has the covariance that a drawn label's gradient has.
            noise = torch.randn(logs.shape, generator=generator, device="cpu").to(logs.device)
            noise *= (logs.detach() / 2).exp_() * batch.real_rows(logs)[:, None]
            for layer, each in zip(
                owners, torch.autograd.grad(logs, inputs, noise, allow_unused=True), strict=True
            ):
                sums[layer] += 0 if each is None else each.double().square().sum().item()
    return sums
