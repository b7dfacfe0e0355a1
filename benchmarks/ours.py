"""gemm-amax's entries, through its public API. All of them write bfloat16."""

import torch

import gemm_amax
from benchmarks.harness import Contender
from benchmarks.operands import Operand, Stack, operator_inputs
from benchmarks.oracle import Product

GEMM = "gemm"
FAST = 'gemm(precision="fast")'


def as_tensor(x: Operand | Stack) -> gemm_amax.BlockScaledTensor:
    return gemm_amax.BlockScaledTensor.from_plain(x.element_bytes, x.plain_scale_bytes, x.format.name.lower())


def fast(a: Operand, b: Operand, product: Product) -> Contender:
    left, right = as_tensor(a), as_tensor(b)
    return Contender(FAST, lambda: gemm_amax.gemm(left, right, precision="fast"), product.check_c_and_amax)


def wrapper(a: Operand, b: Operand, product: Product) -> Contender:
    inputs, block = operator_inputs(a, b), a.format.block
    return Contender(
        "gemm_amax_wrapper",
        lambda: gemm_amax.gemm_amax_wrapper(*inputs, c_dtype=torch.bfloat16, sf_vec_size=block),
        product.check_c_and_amax,
    )


def execute(a: Operand, b: Operand, product: Product, dlpack: bool | None = None) -> Contender:
    device = a.values.device
    c = torch.full((1, len(a.values), len(b.values)), torch.nan, dtype=torch.bfloat16, device=device)
    outputs = c.permute(1, 2, 0), torch.zeros(1, 1, 1, device=device)
    tensors = (*operator_inputs(a, b), *outputs)
    operator = gemm_amax.GemmAmax(*tensors, sf_vec_size=a.format.block, dlpack=dlpack)
    operator.compile()

    def run() -> tuple[torch.Tensor, torch.Tensor]:
        operator.execute(*tensors)
        return outputs

    name = "GemmAmax.execute" if dlpack is None else f"GemmAmax.execute, dlpack={dlpack}"
    return Contender(name, run, product.check_c_and_amax)
