"""Two NVFP4 layers from ordinary tensors. The first one's amax quantizes the second one's input.

Runs on the GPU if there is one, and on the CPU otherwise.
"""

import torch

from gemm_amax import gemm, quantize

TOKENS, FEATURES, HIDDEN = 100, 512, 1000
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

BFLOAT16_ROUNDING = 2**-8
FP4_NOISE = 0.11  # what four bits cost normally distributed values, with a little to spare


def report(what: str, actual: torch.Tensor, expected: torch.Tensor, bound: float) -> None:
    error = ((actual.double() - expected).norm() / expected.norm()).item()
    right = error <= bound
    print(f"{what}: relative error {error:.1e}: {'ok' if right else 'WRONG'}")
    if not right:
        raise SystemExit(1)


def main() -> None:
    torch.manual_seed(0)
    print(f"{TOKENS} tokens through {FEATURES} -> {HIDDEN} -> {FEATURES} features on {DEVICE}")
    x = torch.randn(TOKENS, FEATURES, dtype=torch.bfloat16, device=DEVICE)
    w = torch.randn(HIDDEN, FEATURES, dtype=torch.bfloat16, device=DEVICE)
    bias = torch.randn(HIDDEN, dtype=torch.bfloat16, device=DEVICE)
    next_w = quantize(torch.randn(FEATURES, HIDDEN, device=DEVICE), "nvfp4")  # once, as a model would

    c, amax = gemm(quantize(x, "nvfp4"), quantize(w, "nvfp4"), bias=bias)
    h = quantize(c, "nvfp4", amax=amax)  # the next layer's input, with no extra pass over c
    y, _ = gemm(h, next_w)

    dense_x, dense_w = (quantize(tensor, "nvfp4").dequantize().double() for tensor in (x, w))
    dense_h = h.dequantize().double()
    expected = dense_x @ dense_w.T + bias
    report("first layer", c, expected, BFLOAT16_ROUNDING)
    report("its amax", amax, expected.abs().max(), 5e-5)
    report("its output in NVFP4", dense_h, expected, FP4_NOISE)
    report("second layer", y, dense_h @ next_w.dequantize().double().T, BFLOAT16_ROUNDING)


if __name__ == "__main__":
    main()
