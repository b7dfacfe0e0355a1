"""`matmul_fp8` beside the DeepSpeed kernel whose call it shares."""

import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from benchmarks import graphs, peers
from benchmarks.harness import Absent, Case, Contender, Suite, WrongResultError
from benchmarks.oracle import Product
from benchmarks.timing import batch_time
from gemm_amax.fp8_gemm import matmul_fp8

Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, int], torch.Tensor]
Weight = tuple[torch.Tensor, torch.Tensor]

DEEPSPEED = "DeepSpeed"
N = K = 8192
MS = (1, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
# DeepSpeed reads one scale for each row of a tile, so a group must be whole tiles, of up to 128 columns.
GROUP = 128
LAPS = 2
BFLOAT16_STEP = 2**-7
SUM_ERROR = 2**-10  # of C's root mean square: what the order of a sum may do to an element near zero


def load_deepspeed() -> Kernel:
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


def random_weight(device: torch.device) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Bytes, scales and bfloat16 values. Both kernels read these bytes, normal e4m3fn numbers, alike."""
    limits = torch.finfo(torch.float8_e4m3fn)
    groups = torch.randn(K * N // GROUP, GROUP, device=device)
    scale = groups.abs().amax(1, keepdim=True) / limits.max
    elements = (groups / scale).abs().clamp(limits.tiny, limits.max).copysign(groups).to(torch.float8_e4m3fn)
    values = (elements.float() * scale).bfloat16()
    return elements.view(torch.uint8).view(K, N), scale.flatten(), values.view(K, N)


def contender(
    name: str, kernel: Kernel, x: torch.Tensor, weights: Sequence[Weight], check: Callable[..., None]
) -> Contender:
    run = graphs.replay(lambda weight: kernel(x, weight[0], weight[1], GROUP), weights, x.device, LAPS)
    return Contender(name, run, check)


def deepspeed(kernel: Kernel, x: torch.Tensor, weights: Sequence[Weight], product: Product) -> Contender:
    """Held to the definition, and then to within one rounding of matmul_fp8 in every element."""

    def check(c: torch.Tensor) -> None:
        theirs, ours = c.float(), matmul_fp8(x, *weights[0], GROUP).float()
        product.check_c(c)
        near_zero = SUM_ERROR * ours.square().mean().sqrt().item()
        if apart := int((~torch.isclose(theirs, ours, BFLOAT16_STEP, near_zero)).count_nonzero()):
            raise WrongResultError(f"{apart} elements of C are more than a rounding from matmul_fp8's")

    return contender(DEEPSPEED, kernel, x, weights, check)


def cublas_bf16(x: torch.Tensor, decoded: Sequence[torch.Tensor], product: Product) -> Contender:
    return Contender(peers.CUBLAS_BF16, graphs.replay(x.mm, decoded, x.device, LAPS), product.check_c)


def cases(device: torch.device) -> Iterator[Case]:
    kernel: Kernel | Absent
    try:
        kernel = load_deepspeed()
    except ImportError as error:
        kernel = Absent(DEEPSPEED, str(error))
    weight, scale, values = random_weight(device)
    weights = graphs.copies(lambda: (weight.clone(), scale.clone()), weight.nbytes + scale.nbytes, device)
    decoded = graphs.copies(values.clone, values.nbytes, device)
    for m in MS:
        x = torch.randn(m, K, dtype=torch.bfloat16, device=device)
        product = Product(x, values.T)
        contenders: list[Contender | Absent] = [
            contender("matmul_fp8", matmul_fp8, x, weights, product.check_c),
            kernel if isinstance(kernel, Absent) else deepspeed(kernel, x, weights, product),
            cublas_bf16(x, decoded, product),
        ]
        yield Case(f"bfloat16, groups of {GROUP}", contenders, m)


SUITE = Suite(
    name="fp8",
    title=f"GPU time for matmul_fp8 at N = K = {N}, from CUDA graphs over rotating weights",
    cases=cases,
    timer=functools.partial(batch_time, rotations=4),
    baselines=(DEEPSPEED, peers.CUBLAS_BF16),
)
