"""`matmul_fp8`, and the kernel of DeepSpeed's whose call it shares."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.contenders import products
from benchmarks.harness import graphs
from benchmarks.harness.cases import Trial, kept
from benchmarks.shapes import Shape

Kernel = Callable[[Tensor, Tensor, Tensor, int], Tensor]

# DeepSpeed reads one scale for each row of a tile, so a group must be whole tiles, of up to 128 columns.
GROUP = 128


@functools.cache
def deepspeed() -> Kernel:
    """From its file: importing the package would need all that training does."""
    package = importlib.util.find_spec("deepspeed")
    if package is None or package.origin is None:
        raise ImportError("No module named 'deepspeed'")
    path = Path(package.origin).parent / "ops" / "fp_quantizer" / "fp8_gemm_triton.py"
    spec = importlib.util.spec_from_file_location("deepspeed_fp8_gemm_triton", path)
    if not path.exists() or spec is None or spec.loader is None:
        raise ImportError(f"this DeepSpeed has no {path.name}")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.matmul_fp8_triton


@kept
def _weight(n: int, k: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """(K, N) bytes, scales, and (N, K) values. Both kernels read these bytes, normal e4m3 numbers, alike."""
    limits = torch.finfo(torch.float8_e4m3fn)
    groups = torch.randn(k * n // GROUP, GROUP, device=device)
    scale = groups.abs().amax(1, keepdim=True) / limits.max
    elements = (groups / scale).abs().clamp(limits.tiny, limits.max).copysign(groups).to(torch.float8_e4m3fn)
    values = (elements.float() * scale).bfloat16()
    return elements.view(torch.uint8).view(k, n), scale.flatten(), values.view(k, n).T


def trial(shapes: Sequence[Shape], m: int, device: torch.device, load: Callable[[], Kernel] | None) -> Trial:
    """With no kernel to `load`, cuBLAS multiplies the same values in bfloat16, decoded beforehand."""
    stored = [_weight(n, k, device) for n, k in shapes]
    values = [weight[2] for weight in stored]
    if load is None:
        return products.on_plain_rows(products.cublas_layers(values), values, m)
    kernel = load()

    def layer(elements: Tensor, scale: Tensor) -> products.Layer:
        return lambda x: kernel(x, elements, scale, GROUP)

    nbytes = sum(n * k for n, k in shapes)
    copies = graphs.copies(lambda: [layer(w.clone(), s.clone()) for w, s, _ in stored], nbytes, device)
    return products.on_plain_rows(copies, values, m)
