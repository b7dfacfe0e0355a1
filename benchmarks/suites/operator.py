"""The functions under the layers, on the two products of each dense model's MLP."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.contenders import block_scaled, floor, fp8, fp8_block, mlp, quantizers
from benchmarks.contenders.operands import FORMATS, MXFP4, MXFP8, NVFP4, Format
from benchmarks.contenders.products import BFLOAT16
from benchmarks.harness.cases import TORCH, Contender, Kind, Suite
from benchmarks.shapes import DENSE, Model
from gemm_amax.fp8_gemm import matmul_fp8

HAVE_TCGEN05 = ((10, 0), (10, 3))
CUBLASLT, CUDNN_FRONTEND, BARE = "cuBLASLt", "cudnn-frontend", "the bare products"


def _operator(format: Format, model: Model, m: int, device: torch.device) -> Iterator[Contender]:
    trial = partial(partial, block_scaled.trial, model.mlp, m, format, device)
    yield Contender(format.name, trial(block_scaled.OPERATOR), (BFLOAT16, CUBLASLT, CUDNN_FRONTEND))
    yield Contender(BFLOAT16, trial(None), source=TORCH)
    if device.type == "cuda" and torch.cuda.get_device_capability(device) in HAVE_TCGEN05:
        yield Contender(CUBLASLT, trial(block_scaled.CUBLASLT), source=TORCH)
        yield Contender(CUDNN_FRONTEND, trial(block_scaled.CUDNN_FRONTEND), source="cudnn")


def _gemm(format: Format, fast: bool, model: Model, m: int, device: torch.device) -> Iterator[Contender]:
    trial = partial(partial, block_scaled.trial, model.mlp, m, format, device)
    entry = block_scaled.FAST_GEMM if fast else block_scaled.GEMM
    yield Contender(format.name, trial(entry), (BFLOAT16,))
    yield Contender(BFLOAT16, trial(None), source=TORCH)


def _quantize(format: Format, model: Model, rows: int, device: torch.device) -> Iterator[Contender]:
    k, name = model.hidden, format.name
    ours = partial(partial, quantizers.ours, rows, k, format, device)
    yield Contender(name, ours(transposed=False), (floor.name(name), "torchao"))
    yield Contender(f"{name}, transposed", ours(transposed=True), (floor.name(name),))
    yield Contender("torchao", partial(quantizers.torchao, rows, k, format, device), source="torchao")
    yield floor.contender(name, lambda: 2 * rows * k + format.nbytes(rows * k), device)


def _matmul_fp8(model: Model, m: int, device: torch.device) -> Iterator[Contender]:
    trial = partial(partial, fp8.trial, model.mlp, m, device)
    yield Contender(f"groups of {fp8.GROUP}", trial(lambda: matmul_fp8), (BFLOAT16, "DeepSpeed"))
    yield Contender("DeepSpeed", trial(fp8.deepspeed), source="deepspeed")
    yield Contender(BFLOAT16, trial(None), source=TORCH)


def _mlp(format: Format, model: Model, m: int, device: torch.device) -> Iterator[Contender]:
    yield Contender(format.name, partial(mlp.fused, model, m, format, device), (BARE,))
    yield Contender(BARE, partial(mlp.bare, model, m, format, device))


SUITE = Suite(
    "operator",
    "GPU time for the two products of an MLP, and for quantizing its input.",
    seconds=75,
    kinds=[
        *(Kind("`GemmAmax`, 4096 rows", partial(_operator, f), DENSE, (4096,)) for f in FORMATS),
        *(Kind("`gemm`, 16 rows", partial(_gemm, f, False), DENSE, (16,)) for f in FORMATS),
        Kind("`gemm`, 256 rows", partial(_gemm, NVFP4, False), DENSE, (256,)),
        *(Kind("Fast `gemm`, 4096 rows", partial(_gemm, f, True), DENSE, (4096,)) for f in (MXFP4, MXFP8)),
        Kind("Fast `gemm`, 256 to 4096 rows", fp8_block.dense, fp8_block.MODELS, (256, 1024, 4096)),
        *(Kind("`quantize`, 16384 rows", partial(_quantize, f), DENSE, (16384,)) for f in FORMATS),
        Kind("`matmul_fp8`, 16 rows", _matmul_fp8, DENSE, (16,)),
        Kind("`matmul_fp8`, 1024 rows", _matmul_fp8, DENSE, (1024,)),
        Kind("A fused MLP, 512 and 4096 rows", partial(_mlp, MXFP4), DENSE, (512, 4096)),
    ],
)
