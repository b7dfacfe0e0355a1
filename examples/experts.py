"""A mixture of experts in MXFP4, and a gated MLP whose first product hands NVFP4 to its second.

Runs on the GPU if there is one, and on the CPU otherwise.
"""

import torch
from torch.nn.functional import silu

from gemm_amax import BlockScaledTensor, Gated, gemm, interleave, quantize
from gemm_amax.nn import BlockScaledExperts

TOKENS, FEATURES, HIDDEN = 100, 256, 384
EXPERTS, CHOSEN = 8, 2
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

FLOAT32_SUMS = 1e-4
BFLOAT16_ROUNDING = 2**-8
FP4_NOISE = 0.11  # what four bits cost such values, with a little to spare


def report(what: str, actual: torch.Tensor, expected: torch.Tensor, bound: float) -> None:
    error = ((actual.double() - expected).norm() / expected.norm()).item()
    right = error <= bound
    print(f"{what}: relative error {error:.1e}: {'ok' if right else 'WRONG'}")
    if not right:
        raise SystemExit(1)


def random_weights(format: str, *experts: int) -> list[BlockScaledTensor]:
    """Gate, up and down."""
    shapes = (HIDDEN, FEATURES), (HIDDEN, FEATURES), (FEATURES, HIDDEN)
    return [quantize(torch.randn(*experts, n, k, device=DEVICE) / k**0.5, format) for n, k in shapes]


def linear64(x: torch.Tensor, weight: BlockScaledTensor) -> torch.Tensor:
    return x.double() @ weight.dequantize().double().mT


def run_experts(x: torch.Tensor) -> None:
    gate, up, down = random_weights("mxfp4", EXPERTS)
    experts = BlockScaledExperts(interleave(gate, up), down)
    weights, index = torch.randn(TOKENS, EXPERTS, device=DEVICE).softmax(-1).topk(CHOSEN)

    y = experts(x, index, weights)

    by_every_expert = linear64(silu(linear64(x, gate)) * linear64(x, up), down)
    by_chosen = by_every_expert[index, torch.arange(TOKENS, device=DEVICE)[:, None]]
    expected = (by_chosen * weights[..., None]).sum(1)
    # The layer rounds to bfloat16 between its products, and again at the end.
    report(f"{CHOSEN} of {EXPERTS} experts for each token", y, expected, 2 * BFLOAT16_ROUNDING)


def run_mlp(x: torch.Tensor) -> None:
    gate, up, down = random_weights("nvfp4")
    gate_up = interleave(gate, up)
    # NVFP4 needs a bound on its values beforehand. This one is from other tokens, with room for larger ones.
    bound = 2 * gemm(torch.randn_like(x), gate_up, activation=Gated())[1]

    h, amax = gemm(x, gate_up, activation=Gated(), out_format="nvfp4", out_amax=bound)
    y, _ = gemm(h, down)

    expected = silu(linear64(x, gate)) * linear64(x, up)
    report("an MLP's gated product in NVFP4", h.dequantize(), expected, FP4_NOISE)
    report("its amax", amax, expected.abs().max(), FLOAT32_SUMS)
    report("the MLP's second product", y, linear64(h.dequantize(), down), BFLOAT16_ROUNDING)


def main() -> None:
    torch.manual_seed(0)
    print(f"{TOKENS} tokens through {FEATURES} -> {HIDDEN} -> {FEATURES} features on {DEVICE}")
    x = torch.randn(TOKENS, FEATURES, dtype=torch.bfloat16, device=DEVICE)
    run_experts(x)
    run_mlp(x)


if __name__ == "__main__":
    main()
