"""Multiply MXFP8, MXFP4 and NVFP4 matrices with one call each, and check C and amax.

Runs on the GPU if there is one, and on the CPU otherwise.
"""

import torch

from gemm_amax import gemm_amax_wrapper

M, N, K = 256, 384, 512
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# Element type, scale type, and elements per scale.
FORMATS = {
    "MXFP8": (torch.float8_e4m3fn, torch.float8_e8m0fnu, 32),
    "MXFP4": (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu, 32),
    "NVFP4": (torch.float4_e2m1fn_x2, torch.float8_e4m3fn, 16),
}
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])


def random_elements(rows: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """A matrix as it is stored, and the (rows, K) values that it holds."""
    if dtype == torch.float4_e2m1fn_x2:
        codes = torch.randint(16, (rows, K), dtype=torch.uint8)
        packed = codes[:, 0::2] | (codes[:, 1::2] << 4)  # two to a byte, the even index in the low half
        return packed.to(DEVICE).view(dtype), FP4_VALUES[codes.long()]
    elements = torch.randn(rows, K).to(dtype)
    return elements.to(DEVICE), elements.float()


def to_blocked(scales: torch.Tensor) -> torch.Tensor:
    """Tile (rows, blocks) scales by 128 × 4, as tensor cores read them. Other sizes need padding first."""
    rows, blocks = scales.shape
    tiles = scales.view(torch.uint8).view(1, rows // 128, 4, 32, blocks // 4, 4)
    return tiles.permute(0, 1, 4, 3, 2, 5).contiguous().to(DEVICE).view(scales.dtype)


def random_operand(rows: int, name: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Elements with a batch dimension of 1, their scales, and the float64 matrix that the two stand for."""
    element_dtype, scale_dtype, block = FORMATS[name]
    elements, values = random_elements(rows, element_dtype)
    scales = (2 ** (4 * torch.rand(rows, K // block) - 3)).to(scale_dtype)
    dense = values.double() * scales.double().repeat_interleave(block, dim=1)
    return elements.unsqueeze(-1), to_blocked(scales), dense


def main() -> None:
    torch.manual_seed(0)
    print(f"C = A @ B.T with M={M}, N={N}, K={K} on {DEVICE}")
    for name, (_, _, block) in FORMATS.items():
        a, sfa, dense_a = random_operand(M, name)
        b, sfb, dense_b = random_operand(N, name)

        c, amax = gemm_amax_wrapper(a, b, sfa, sfb, sf_vec_size=block)

        expected = dense_a @ dense_b.T
        error = ((c[:, :, 0].cpu() - expected).norm() / expected.norm()).item()
        right = error <= 5e-5 and amax.item() == c.abs().max().item()
        print(f"{name}: amax {amax.item():8.3f}, relative error {error:.1e}: {'ok' if right else 'WRONG'}")
        if not right:
            raise SystemExit(1)


if __name__ == "__main__":
    main()
