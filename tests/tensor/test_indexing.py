"""Indexing and joining give what the same operation gives on the dequantized values."""

import random
from collections.abc import Iterable
from dataclasses import replace

import pytest
import torch

from gemm_amax import BlockScaledTensor, cat, gemm, interleave, quantize, stack
from tests.support import quantized
from tests.support.cases import FORMATS, assert_identical, bits
from tests.support.quantized import (
    ALL_FORMATS,
    FLOATS,
    assert_same_bits,
    exact_operand,
    label,
    normal,
    varied,
)


def random_tensor(rng, shape, format, device):
    """With no global scale, one, or any shape of them that broadcasts to the rows."""
    seed = rng.randrange(1000)
    q = quantize(varied(*shape, dtype=torch.float16, seed=seed).to(device), format)
    scales = [*(rng.choice([1, size, size]) for size in shape[:-1]), 1][rng.choice([0, 0, 1, len(shape)]) :]
    whole = normal(*scales, seed=seed).exp2().to(device)
    return replace(q, global_scale=None if rng.random() < 0.25 else whole)


def random_shape(rng, least_rank):
    limits = (3, 4, 140, 150)[rng.randint(0, 4 - least_rank) :]
    return [rng.randint(1, limit) for limit in limits]


def random_index(rng, shape, block):
    def entry(size):
        ends = [rng.choice([None, rng.randint(-size - 2, size + 2)]) for _ in range(2)]
        return rng.choice([rng.randrange(-size, size), slice(None), slice(*ends, rng.choice([None, 1, 3]))])

    k = shape[-1]
    cuts = [None, k, k + 5, *range(0, k, block), *range(-k, 0, block)]
    entries = [*map(entry, shape[:-1]), slice(rng.choice([None, *cuts[3:]]), rng.choice([None, *cuts]))]
    first, last = sorted(rng.randint(0, len(shape)) for _ in range(2))
    return tuple(rng.choice([entries, entries[:last], [*entries[:first], ..., *entries[last:]]]))


def check(q, values, format):
    """It has these values, and zeros in all the padding that kernels read."""
    assert (q.format, q.shape, q.ndim, q.dtype) == (format, values.shape, values.ndim, torch.float16)
    assert_identical(q.dequantize(), values)
    rebuilt = BlockScaledTensor.from_plain(q.data, q.scales, format, q.global_scale)
    assert q._elements.is_contiguous()
    assert_same_bits((q._elements, q._blocked_scales), (rebuilt._elements, rebuilt._blocked_scales))


@pytest.mark.parametrize("seed", range(40))
def test_random_indices(seed, device):
    rng, format = random.Random(seed), ALL_FORMATS[seed % 4]
    q = random_tensor(rng, random_shape(rng, 1), format, device)
    values = q.dequantize()
    for _ in range(8):
        index = random_index(rng, q.shape, FORMATS[format].block)
        check(q[index], values[index], format)


@pytest.mark.parametrize("seed", range(40))
def test_random_joins(seed, device):
    rng, format = random.Random(seed), ALL_FORMATS[seed % 4]
    *leading, _, k = shape = random_shape(rng, 2)
    alike = [random_tensor(rng, shape, format, device) for _ in range(3)]
    values = [q.dequantize() for q in alike]
    check(stack(alike), torch.stack(values), format)
    alternating = torch.empty(*leading, 2 * shape[-2], k, device=device)
    alternating[..., 0::2, :], alternating[..., 1::2, :] = values[:2]
    check(interleave(*alike[:2]), alternating, format)
    parts = [random_tensor(rng, [*leading, rng.choice([0, 1, 37, 128]), k], format, device) for _ in range(3)]
    parts = parts[: rng.randint(1, 3)]
    check(cat(parts), torch.cat([q.dequantize() for q in parts], -2), format)


def test_the_shapes_of_global_scales(device):
    first, second = (quantize(varied(5, 48, seed=seed).to(device), "nvfp4") for seed in (0, 2))
    both = torch.stack([first.global_scale, second.global_scale])
    assert_same_bits(stack([first, second]).global_scale, both.view(2, 1, 1))
    assert_same_bits(cat([first, second]).global_scale, both.repeat_interleave(5)[:, None])
    assert_same_bits(interleave(first, second).global_scale, both.repeat(5)[:, None])
    assert_same_bits(stack([first[0], second[0]]).global_scale, both[:, None])
    assert_same_bits(stack((first, second))[1], second)
    plain = quantize(varied(5, 48).to(device), "mxfp4")
    for q in (cat([plain, plain]), stack([plain, plain]), interleave(plain, plain), plain[1:]):
        assert q.global_scale is None


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_the_results_multiply(format, device):
    a = exact_operand((9, 112), format, device)
    weights = [exact_operand((rows, 112), format, device, seed=rows) for rows in (131, 40, 7)]
    joined = cat([weight.tensor() for weight in weights])
    expected = torch.cat([quantized.product(a, weight) for weight in weights], 1)
    quantized.check_result(gemm(a.tensor(), joined), expected)
    quantized.check_result(gemm(a.tensor()[2:], joined[100:150]), expected[2:, 100:150])
    cut = a.tensor()[:, 32:], joined[:, 32:]
    quantized.check_result(gemm(*cut), quantized.product(*cut))


def test_a_result_has_memory_of_its_own(device):
    q = quantize(varied(4, 64).to(device), "nvfp4")
    before = q.dequantize()
    for result in (q[...], q[:2], q[0], cat([q]), stack([q])):
        for part in (result._elements, result._blocked_scales, result.global_scale):
            bits(part).zero_()
    assert_identical(q.dequantize(), before)


@pytest.mark.parametrize("dtype", FLOATS, ids=label)
def test_tensors_of_two_dtypes_join_as_in_torch(dtype):
    x = [torch.ones(2, 32, dtype=each) for each in (torch.float16, dtype)]
    assert cat([quantize(each, "mxfp8") for each in x]).dtype == torch.cat(x).dtype


def test_on_the_meta_device():
    q = quantize(torch.empty(6, 64, device="meta"), "nvfp4")
    assert stack([cat([q, q[1:3]]), interleave(q[:4], q[2:])])[:, 1:, 16:].shape == (2, 7, 48)


@pytest.mark.parametrize("dynamic", [None, pytest.param(True, marks=pytest.mark.slow)])
def test_compiled_equals_eager(dynamic, device):
    def function(x, weight):
        q = quantize(x, "nvfp4", per_row=True)
        return stack([cat([q[1:], weight]), cat([weight, q[:-1]])])[1, ..., 16:], interleave(q, q)[0]

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    weight = quantize(varied(7, 75, dtype=torch.float32).to(device), "nvfp4")
    for m in (5, 130):
        x = varied(m, 75, seed=m).to(device)
        actual, expected = compiled(x, weight), function(x, weight)
        assert_same_bits(actual, expected)
        assert [q.dtype for q in actual] == [torch.float32, torch.bfloat16]
    torch.compiler.reset()


Q = quantize(torch.ones(4, 70), "mxfp4")


def test_it_is_not_iterable():
    assert not isinstance(Q, Iterable)
    with pytest.raises(TypeError, match="not iterable"):
        list(Q)


@pytest.mark.parametrize(
    ("index", "error", "message"),
    [
        ((0, 0), ValueError, "between mxfp4's blocks of 32.*got 0"),
        ((..., slice(16, None)), ValueError, "between mxfp4's blocks of 32.*16"),
        ((..., slice(-1)), ValueError, "between mxfp4's blocks of 32.*K = 70"),
        ((..., slice(0, 64, 32)), ValueError, "no step"),
        (slice(None, None, -1), ValueError, "positive step"),
        (slice(0.5), ValueError, "slice of integers.*float"),
        (None, ValueError, "integers, slices.*NoneType"),
        (True, ValueError, "integers, slices.*bool"),
        ([0, 1], ValueError, "integers, slices.*list"),
        (torch.tensor([0, 1]), ValueError, "integers, slices.*Tensor"),
        (4, IndexError, "index 4 is out of range for dimension 0, of size 4"),
        (-5, IndexError, "index -5 is out of range"),
        ((0, slice(None), 0), IndexError, "too many"),
        ((..., 0, ...), IndexError, "only one"),
    ],
)
def test_refused_indices(index, error, message):
    with pytest.raises(error, match=message):
        Q[index]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cat([]), "^tensors: expected at least one"),
        (lambda: stack(Q), "^tensors: expected a list"),
        (lambda: cat([torch.ones(4, 70), Q]), r"^tensors\[0\]: expected a BlockScaledTensor"),
        (lambda: cat([Q, quantize(torch.ones(4, 70), "nvfp4")]), r"^tensors\[1\]: .*mxfp4, got nvfp4"),
        (lambda: cat([Q, quantize(torch.ones(3, 69), "mxfp4")]), r"^tensors\[1\]: .*\(3, 70\).*\(3, 69\)"),
        (lambda: cat([Q, stack([Q])]), r"^tensors\[1\]: expected shape"),
        (lambda: cat([Q, Q.to("meta")]), r"^tensors\[1\]: .*meta"),
        (lambda: cat([Q[0], Q[1]]), r"^tensors\[0\]: expected at least 2 dimensions"),
        (lambda: cat([Q, replace(Q, global_scale=torch.ones(4))]), r"^global_scale: .*\(4, 1\)"),
        (lambda: stack([Q, Q[1:]]), r"^tensors\[1\]: expected shape \(4, 70\)"),
        (lambda: interleave(Q, Q[1:]), r"^up: expected shape \(4, 70\), to go with gate"),
    ],
)
def test_refused_joins(call, message):
    with pytest.raises(ValueError, match=message):
        call()
