"""Check and compile once, then execute many times into your own buffers, keeping a running amax.

Runs on the GPU if there is one, and on the CPU otherwise.
"""

import torch

from gemm_amax import GemmAmax

M, N, K, L = 256, 384, 512, 2
BLOCK = 32
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def quantize_mxfp8(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """From (L, rows, K): elements (rows, K, L), their scales, and the values that the two stand for."""
    blocks = x.unflatten(-1, (-1, BLOCK))
    largest = torch.finfo(torch.float8_e4m3fn).max
    exponents = (blocks.abs().amax(-1, keepdim=True) / largest).log2().ceil()
    elements = (blocks / 2**exponents).to(torch.float8_e4m3fn)
    dense = (elements.double() * 2**exponents).flatten(-2)

    # An E8M0 scale is a biased exponent. Scales are stored in tiles of 128 rows by 4 blocks.
    tiles = (exponents + 127).to(torch.uint8).view(L, -1, 4, 32, K // (4 * BLOCK), 4)
    scales = tiles.permute(0, 1, 4, 3, 2, 5).contiguous().view(torch.float8_e8m0fnu)
    return elements.flatten(-2).permute(1, 2, 0), scales, dense


def main() -> None:
    torch.manual_seed(0)
    print(f"{L} MXFP8 products with M={M}, N={N}, K={K} on {DEVICE}")
    a, sfa, _ = quantize_mxfp8(torch.randn(L, M, K, device=DEVICE))
    b, sfb, dense_b = quantize_mxfp8(torch.randn(L, N, K, device=DEVICE))
    c = torch.empty(L, M, N, device=DEVICE).permute(1, 2, 0)
    amax = torch.zeros(1, device=DEVICE)

    op = GemmAmax(a, b, sfa, sfb, c, amax, sf_vec_size=BLOCK)
    op.check_support()
    op.compile()

    largest_so_far = 0.0
    for step, spread in enumerate([1.0, 4.0, 2.0]):
        a, sfa, dense_a = quantize_mxfp8(spread * torch.randn(L, M, K, device=DEVICE))

        op.execute(a, b, sfa, sfb, c, amax)  # amax = max(amax, max|C|)

        expected = (dense_a @ dense_b.mT).permute(1, 2, 0)
        error = ((c - expected).norm() / expected.norm()).item()
        largest_so_far = max(largest_so_far, c.abs().max().item())
        right = error <= 5e-5 and amax.item() == largest_so_far
        print(
            f"step {step}: amax {amax.item():8.3f}, relative error {error:.1e}: {'ok' if right else 'WRONG'}"
        )
        if not right:
            raise SystemExit(1)


if __name__ == "__main__":
    main()
