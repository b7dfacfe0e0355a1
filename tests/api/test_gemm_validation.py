"""Each bad argument of `gemm` gets a ValueError that starts with its name and gives the cause."""

import itertools

import pytest
import torch

from gemm_amax import gemm, quantize
from tests.support.quantized import ALL_FORMATS

M, N, K = 4, 8, 64


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


def scaled(*shape, format="mxfp4"):
    return quantize(ones(*shape), format)


REFUSALS = {
    "another K": (lambda: {"b": scaled(N, 96)}, r"^[ab]\b(?=.*64)(?=.*96)"),
    "another K in the same bytes": (lambda: {"b": scaled(N, 63)}, r"^[ab]\b(?=.*64)(?=.*63)"),
    "plain a with packed K": (lambda: {"a": ones(M, 32, dtype=torch.half)}, r"^[ab]\b(?=.*64)(?=.*32)"),
    "integer a": (lambda: {"a": ones(M, K, dtype=torch.int32)}, r"^a\b.*int32"),
    "float32 a": (lambda: {"a": ones(M, K)}, r"^a\b.*float32"),
    "fp8 a without scales": (lambda: {"a": ones(M, K).to(torch.float8_e4m3fn)}, r"^a\b.*float8_e4m3fn"),
    "scalar a": (lambda: {"a": ones(dtype=torch.bfloat16)}, r"^a\b"),
    "no a": (lambda: {"a": None}, r"^a\b"),
    "plain b": (lambda: {"b": ones(N, K, dtype=torch.bfloat16)}, r"^b\b.*BlockScaledTensor"),
    "vector b": (lambda: {"b": scaled(K)}, r"^b\b"),
    "only b batched": (lambda: {"b": scaled(2, N, K)}, r"^[ab]\b"),
    "other batches": (lambda: {"a": scaled(3, M, K), "b": scaled(2, N, K)}, r"^[ab]\b"),
    "permuted batches": (lambda: {"a": scaled(3, 2, M, K), "b": scaled(2, 3, N, K)}, r"^[ab]\b"),
    "short bias": (lambda: {"bias": ones(N - 1)}, r"^bias\b.*7"),
    "matrix bias": (lambda: {"bias": ones(M, N)}, r"^bias\b"),
    "integer bias": (lambda: {"bias": ones(N, dtype=torch.int32)}, r"^bias\b.*int32"),
    "number as bias": (lambda: {"bias": 1.0}, r"^bias\b"),
    "alpha for each row": (lambda: {"alpha": ones(M)}, r"^alpha\b"),
    "integer alpha": (lambda: {"alpha": ones(N, dtype=torch.int64)}, r"^alpha\b.*int64"),
    "text as alpha": (lambda: {"alpha": "2"}, r"^alpha\b"),
    "integer out_dtype": (lambda: {"out_dtype": torch.int8}, r"^out_dtype\b.*int8"),
    "float64 out_dtype": (lambda: {"out_dtype": torch.float64}, r"^out_dtype\b.*float64"),
    "fp4 out_dtype": (lambda: {"out_dtype": torch.float4_e2m1fn_x2}, r"^out_dtype\b.*float4"),
    "unknown precision": (lambda: {"precision": "high"}, r"^precision\b.*high"),
    "transposed out": (lambda: {"out": ones(N, M)}, r"^out\b"),
    "integer out": (lambda: {"out": ones(M, N, dtype=torch.int32)}, r"^out\b.*int32"),
    "list as out": (lambda: {"out": []}, r"^out\b"),
}


def moved(arguments, device):
    return {name: value.to(device) if hasattr(value, "to") else value for name, value in arguments.items()}


@pytest.mark.parametrize("name", REFUSALS)
def test_refusal(name, device):
    change, message = REFUSALS[name]
    arguments = moved({"a": scaled(M, K), "b": scaled(N, K)} | change(), device)
    with pytest.raises(ValueError, match=message):
        gemm(**arguments)


@pytest.mark.parametrize(
    ("first", "second"),
    [(a, b) for a, b in itertools.permutations(ALL_FORMATS, 2) if not a.startswith("mxfp8") or b == "nvfp4"],
)
def test_formats_that_do_not_go_together(first, second, device):
    out = torch.full((M, N), 7.0, device=device)
    with pytest.raises(ValueError, match=rf"^[ab]\b(?=.*{first})(?=.*{second})"):
        gemm(scaled(M, K, format=first).to(device), scaled(N, K, format=second).to(device), out=out)
    assert (out == 7).all()


@pytest.mark.parametrize("name", ["a", "b", "bias", "alpha", "out"])
@pytest.mark.parametrize(
    ("here", "there"),
    [
        ("cpu", "meta"),
        *(pytest.param(*pair, marks=pytest.mark.gpu) for pair in [("cpu", "cuda"), ("cuda", "cpu")]),
    ],
)
def test_tensors_on_two_devices(name, here, there):
    arguments = {"a": scaled(M, K), "b": scaled(N, K), "bias": ones(N), "alpha": ones(N), "out": ones(M, N)}
    arguments = moved(arguments, here) | {name: arguments[name].to(there)}
    subject = "[ab]" if name in ("a", "b") else name
    with pytest.raises(ValueError, match=rf"^{subject}\b(?=.*{here})(?=.*{there})"):
        gemm(**arguments)
