"""check_support, compile, execute and the wrappers, called as code written for cudnn-frontend calls them."""

import copy
import ctypes
import inspect
from dataclasses import replace
from types import SimpleNamespace

import numpy
import pytest
import torch

from api_base import APIBase
from gemm_amax import GemmAmax, GemmAmaxSm90, GemmAmaxSm100, gemm_amax_wrapper, gemm_amax_wrapper_sm100
from tests.support.calls import compiled, native_class, wrap
from tests.support.cases import Case

NAMES = ("a", "b", "sfa", "sfb", "c", "amax")
REQUIRED = inspect.Parameter.empty


def parameters(function):
    return [(name, parameter.default) for name, parameter in inspect.signature(function).parameters.items()]


def options(tile, cluster):
    return [
        ("acc_dtype", torch.float32),
        ("mma_tiler_mn", tile),
        ("cluster_shape_mn", cluster),
        ("sf_vec_size", 32),
    ]


@pytest.mark.parametrize(
    ("cls", "tile", "cluster"),
    [(GemmAmaxSm100, (128, 128), (1, 1)), (GemmAmaxSm90, None, None), (GemmAmax, None, None)],
)
def test_class_signatures(cls, tile, cluster):
    assert issubclass(cls, APIBase)
    samples = [(f"sample_{name}", REQUIRED) for name in NAMES]
    assert parameters(cls) == [*samples, *options(tile, cluster), ("dlpack", None)]


@pytest.mark.parametrize(
    ("wrapper", "tile", "cluster"),
    [(gemm_amax_wrapper_sm100, (128, 128), (1, 1)), (gemm_amax_wrapper, None, None)],
)
def test_wrapper_signatures(wrapper, tile, cluster):
    tensors = [(f"{name}_tensor", REQUIRED) for name in NAMES[:4]]
    output = [("c_major", "n"), ("c_dtype", torch.float32)]
    assert parameters(wrapper) == [*tensors, *output, *options(tile, cluster), ("stream", None)]


def test_every_step_takes_keywords(device):
    problem = Case().build(device)
    op = GemmAmax(**{f"sample_{name}": getattr(problem, name) for name in NAMES})
    assert op.check_support() is True
    op.compile(current_stream=None)
    problem.check_untouched()
    tensors = {f"{name}_tensor": getattr(problem, name) for name in NAMES}
    for call in (
        lambda: op.execute(**tensors, current_stream=None, skip_compile=False),
        lambda: op(**tensors),
    ):
        problem.poison()
        call()
        problem.check()


def test_execute_before_compile_is_refused(device):
    problem = Case().build(device)
    op = GemmAmax(*problem.tensors)
    op.check_support()
    with pytest.raises(RuntimeError, match="compile"):
        op.execute(*problem.tensors)
    problem.check_untouched()


def test_call_compiles_first(device):
    problem = Case().build(device)
    GemmAmax(*problem.tensors)(*problem.tensors)
    problem.check()


def test_skip_compile_compiles_first(device):
    problem = Case().build(device)
    GemmAmax(*problem.tensors).execute(*problem.tensors, skip_compile=True)
    problem.check()


def test_compile_needs_no_check_support_and_may_be_repeated(device):
    problem = Case().build(device)
    op = GemmAmax(*problem.tensors)
    op.compile()
    op.compile()
    op.execute(*problem.tensors)
    problem.check()


@pytest.mark.parametrize("dlpack", [None, False])
@pytest.mark.parametrize(
    "changes",
    [
        {"seed": 1},
        {"m": 1},
        {"m": 400, "n": 272, "k": 32, "l": 3},
        {"padded": True},
        {"atom_view": False},
        {"majors": "mn"},
        {"c_major": "m"},
    ],
    ids=str,
)
def test_execute_takes_other_sizes_and_strides(changes, dlpack, device):
    sample = Case().build(device)
    op = compiled(sample, dlpack=dlpack)
    other = replace(sample.case, **changes).build(device)
    op.execute(*other.tensors)
    other.check()
    sample.check_untouched()
    op.execute(*sample.tensors)
    sample.check()


def test_result_unpacks_and_answers_keys(device):
    problem = Case().build(device)
    result = gemm_amax_wrapper(*problem.inputs)
    c, amax = result
    assert result["c_tensor"] is c
    assert result["amax_tensor"] is amax
    problem.check_result(c, amax)
    with pytest.raises(KeyError):
        result["d_tensor"]


def test_result_is_a_dict():
    result = gemm_amax_wrapper(*Case().build("cpu").inputs)
    c, amax = result
    assert isinstance(result, dict)
    assert result == {**result} == dict(result) == result.copy() == {"c_tensor": c, "amax_tensor": amax}
    assert list(map(id, (result[0], result[-1], *result[:1], *reversed(result)))) == list(
        map(id, (c, amax, c, amax, c))
    )
    assert torch.equal(copy.deepcopy(result)["c_tensor"], c)
    result["step"] = 3
    assert result.pop("amax_tensor") is amax
    assert list(result.keys()) == ["c_tensor", "step"]


@pytest.mark.parametrize(
    "stream",
    [0, ctypes.c_void_p(0), SimpleNamespace(__cuda_stream__=lambda: (0, 0))],
    ids=["int", "pointer", "protocol"],
)
def test_a_stream_may_be_its_handle(stream, device):
    problem = Case().build(device)
    compiled(problem).execute(*problem.tensors, current_stream=stream)
    problem.check()
    problem.check_result(*wrap(problem, stream=stream))


@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        *((each, torch.float16) for each in ("float16", "half", numpy.float16, numpy.dtype("float16"))),
        ("bfloat16", torch.bfloat16),
        ("float8_e4m3fn", torch.float8_e4m3fn),
        ("float4_e2m1fn", torch.float4_e2m1fn_x2),
        (numpy.uint8, torch.uint8),
    ],
    ids=str,
)
def test_a_dtype_may_be_numpys_or_a_name(given, dtype, device):
    problem = Case(format="mxfp4", c_dtype=dtype).build(device)
    for acc_dtype in ("float32", numpy.float32):
        problem.check_result(*gemm_amax_wrapper(*problem.inputs, c_dtype=given, acc_dtype=acc_dtype))


@pytest.mark.parametrize("real", [0, 4], ids=["all", "outputs"])
def test_samples_may_be_on_the_meta_device(real, device):
    problem = Case().build(device)
    if not real and torch.cuda.is_available():
        problem = Case().build("cuda")
    empty = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in problem.tensors]
    op = GemmAmax(*problem.tensors[:real], *empty[real:])
    op.compile()
    with pytest.raises(ValueError, match="meta"):
        op.execute(*empty)
    op.execute(*problem.tensors)
    problem.check()


def test_the_wrapper_computes_nothing_on_the_meta_device():
    inputs = Case().build("cpu").inputs
    empty = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in inputs]
    with pytest.raises(RuntimeError, match="meta"):
        gemm_amax_wrapper(*empty)


def test_wrapper_results_are_fresh(device):
    large, small = Case().build(device), Case().build(device)
    small.fill("a", 0.5, scale=2.0**-10)
    first, second = wrap(large), wrap(small)
    large.check_result(*first)
    small.check_result(*second)


def test_wrapper_tells_apart_calls_of_one_shape(device):
    square = Case(128, 128, 128)
    for changes in (
        {},
        {"majors": "mn"},
        {"format": "e4m3_e5m2"},
        {"c_major": "m"},
        {"c_dtype": torch.float16},
    ):
        problem = replace(square, **changes).build(device)
        problem.check_result(*wrap(problem))
    # At K = 64 the scales of both block sizes have one shape, so only sf_vec_size differs.
    for format in ("mxfp4", "mxfp4_block16", "nvfp4"):
        problem = Case(k=64, format=format).build(device)
        problem.check_result(*wrap(problem))


def test_wrapper_ignores_torchs_default_dtype_and_autocast(device):
    problem = Case().build(device)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast(device, torch.bfloat16):
            result = wrap(problem)
    finally:
        torch.set_default_dtype(torch.float32)
    problem.check_result(*result)


@pytest.mark.parametrize("cls", [GemmAmaxSm90, GemmAmaxSm100])
def test_architecture_classes_refuse_cpu_tensors(cls):
    problem = Case().build("cpu")
    op = cls(*problem.tensors)
    for step in (op.check_support, op.compile, lambda: op(*problem.tensors)):
        with pytest.raises(RuntimeError, match=r"\bGemmAmax\b") as refusal:
            step()
        assert "cpu" in str(refusal.value).lower()
    problem.check_untouched()


def test_sm100_wrapper_refuses_cpu_tensors():
    with pytest.raises(RuntimeError, match=r"\bGemmAmax\b"):
        wrap(Case().build("cpu"), gemm_amax_wrapper_sm100)


@pytest.mark.gpu
def test_the_other_architectures_class_names_the_device():
    other = GemmAmaxSm100 if native_class() is GemmAmaxSm90 else GemmAmaxSm90
    with pytest.raises(RuntimeError, match=r"\bGemmAmax\b") as refusal:
        other(*Case().build("cuda").tensors).check_support()
    assert torch.cuda.get_device_name() in str(refusal.value)
