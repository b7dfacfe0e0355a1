"""The activation of sorted rows and its backward pass, against autograd in float64."""

import torch

from gemm_amax._api.activation import as_numbers
from gemm_amax._api.experts import routed
from tests.support.activations import GPT_OSS, activated
from tests.support.quantized import normal

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
# Tokens, choices, the values' columns, and the dtypes of the values, the results and the weights.
SHAPES = [
    (1, 1, 8, BF16, BF16, F32),
    (3, 3, 808, BF16, BF16, BF16),  # a lane's second turn, with one chunk or none
    (2, 3, 300, F32, BF16, F16),
    (5, 1, 12, F32, F16, F32),
    (2, 2, 132, F32, F32, BF16),
    (3, 2, 6, BF16, BF16, F32),  # no multiple of 16 bytes
]


def check(device, tokens=3, k=2, n=40, dtype=F32, result_dtype=F32, weight_dtype=F32, activation=GPT_OSS):
    """With more than one choice, one is absent. Its weight, and the row that is no one's, hold NaN."""
    total = tokens * k
    positions = torch.randperm(total, generator=torch.Generator().manual_seed(n)).view(tokens, k)
    used = max(total - 1, 1)
    is_here = positions < used
    values, weights = (4 * normal(total, n)).to(dtype), normal(tokens, k, seed=1).to(weight_dtype)
    values[0, :6] = torch.tensor([7, 7, 1, -7, -60, 60])  # at gpt-oss's limits, and where σ is 0

    leaves = values.double().requires_grad_(), weights.double().requires_grad_()
    factors = leaves[1].flatten()[positions.flatten().argsort()]
    results = (activated(leaves[0], activation) * factors[:, None])[:used]
    grad = normal(total, results.shape[1], seed=2).to(result_dtype)
    values_grad, weights_grad = torch.autograd.grad(results, leaves, grad[:used].double())

    values[used:], grad[used:], weights[~is_here] = torch.nan, torch.nan, torch.nan
    given = [each.to(device) for each in (values, positions.masked_fill(~is_here, -1).int(), weights)]
    forward = routed.activate_rows(*given, result_dtype, *as_numbers(activation))
    backward = routed.activate_rows_backward(*given, grad.to(device), *as_numbers(activation))
    assert [each.dtype for each in (forward, *backward)] == [result_dtype, dtype, F32]
    for actual, expected in ((forward[:used], results), (backward[0][:used], values_grad[:used])):
        rtol = torch.finfo(actual.dtype).eps / 2 + 1e-5
        torch.testing.assert_close(actual.cpu().double(), expected.detach(), rtol=rtol, atol=1e-5)
    assert (backward[1].cpu() - weights_grad).norm() <= 1e-5 * weights_grad.norm()
    assert not backward[1].cpu()[~is_here].any()
