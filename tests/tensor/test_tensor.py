"""`BlockScaledTensor`: its parts, its values, moving and saving it, and the blocked layout of scales."""

import copy
import io
import math
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.utils import _pytree as pytree

import gemm_amax
from gemm_amax import BlockScaledTensor, from_blocked, gemm, quantize, to_blocked
from tests.support import oracle, quantized
from tests.support.calls import python
from tests.support.cases import BOUND, FORMATS, assert_identical, bits
from tests.support.oracle import E2M1, E4M3, E5M2, E8M0
from tests.support.quantized import (
    ALL_FORMATS,
    FLOATS,
    Plain,
    assert_same_bits,
    exact_operand,
    label,
    varied,
    with_global_scales,
)

SAVED = Path(__file__).parents[1] / "data" / "saved_tensors_v1.pt"
SAVED_V2 = SAVED.with_name("saved_tensors_v2.pt")

formats = pytest.mark.parametrize("format", ALL_FORMATS)


@pytest.mark.parametrize(
    "name",
    ["BlockScaledTensor", "cat", "from_blocked", "gemm", "interleave", "quantize", "stack", "to_blocked"],
)
def test_public_names(name):
    assert name in gemm_amax.__all__


@formats
@pytest.mark.parametrize("shape", [(48,), (1, 2), (130, 464), (2, 3, 5, 70), (0, 32), (4, 0)], ids=label)
def test_from_plain_keeps_its_parts(format, shape, device):
    plain = exact_operand(shape, format, device)
    q = plain.tensor()
    plain.check(q)
    assert isinstance(q.shape, torch.Size)
    assert_identical(q.dequantize().double(), plain.dequantize())
    plain.check(BlockScaledTensor.from_plain(plain.data, plain.scales, format, plain.global_scale))


@formats
def test_from_plain_takes_views(format, device):
    plain, other = exact_operand((133, 96), format, device), exact_operand((5, 96), format, device, seed=1)
    layouts = [
        lambda part: part.T.contiguous().T,
        lambda part: torch.cat([part, part], dim=1)[:, : part.shape[1]],
        lambda part: torch.cat([part.flatten()[:1], part.flatten()])[1:].view_as(part),
    ]
    for layout in layouts:
        q = BlockScaledTensor.from_plain(layout(plain.data), layout(plain.scales), format, plain.global_scale)
        plain.check(q)
        assert_identical(q.dequantize().double(), plain.dequantize())
        quantized.check_result(gemm(other.tensor(), q), quantized.product(other, plain))


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)], ids=label)
def test_global_scale_as_a_tensor(shape, device):
    plain = exact_operand((4, 32), "nvfp4", device)
    global_scale = torch.full(shape, plain.global_scale, device=device)
    plain.check(BlockScaledTensor.from_plain(plain.data, plain.scales, "nvfp4", global_scale))


@formats
@pytest.mark.parametrize("scales", [(), (133, 1), (2, 1, 1, 1), (3, 1, 1), (2, 3, 133, 1)], ids=label)
def test_global_scales_that_broadcast_to_the_rows(format, scales, device):
    plain = with_global_scales(exact_operand((2, 3, 133, 70), format, "cpu"), scales)
    for q in (plain.tensor(device), plain.tensor().to(device)):
        plain.check(q)
        assert q.global_scale.device.type == device
        for dtype in FLOATS:
            assert_identical(q.dequantize(dtype).double().cpu(), plain.dequantize(dtype))


def test_a_row_of_global_scales_may_be_a_view_or_another_float(device):
    plain = exact_operand((40, 64), "mxfp8", device)
    rows = quantized.normal(40, 2, device=device).bfloat16()
    plain.global_scale = rows[:, 1:].float()
    for given in (rows[:, 1:], rows.float()[:, 1:], rows.double()[:, 1:].requires_grad_()):
        q = BlockScaledTensor.from_plain(plain.data, plain.scales, "mxfp8", given)
        plain.check(q)
        assert_identical(q.dequantize().double(), plain.dequantize())


@formats
@pytest.mark.parametrize("dtype", FLOATS, ids=label)
def test_dequantize_every_code_under_every_scale(format, dtype, device):
    rows = 128 if format == "nvfp4" else 256
    codes = (torch.arange(256) % len(oracle.VALUES[FORMATS[format].a])).to(torch.uint8).repeat(rows, 1)
    scales = torch.arange(rows).to(torch.uint8)[:, None].repeat(1, 256 // FORMATS[format].block)
    for global_scale in (None, 0.3, 1e-40, 1e36) if format == "nvfp4" else (None,):
        plain = Plain(format, codes, scales, global_scale and quantized.to_float32(global_scale).item())
        values = plain.tensor(device).dequantize(dtype)
        assert (values.dtype, values.device.type) == (dtype, device)
        assert_identical(values.double().cpu(), plain.dequantize(dtype))


@formats
def test_to_moves_every_part_and_keeps_an_odd_k(format, device):
    x = varied(2, 130, 75)
    expected = quantized.quantize(x, format)
    for target in (device, torch.device(device)):
        q = quantize(x, format).to(target)
        parts = [part for part in (q.data, q.scales, q.global_scale) if part is not None]
        assert {part.device.type for part in parts} == {device}
        expected.check(q)
        assert_identical(q.dequantize().double().cpu(), expected.dequantize())
        expected.check(q.to("cpu"))


@pytest.mark.parametrize("dtype", FLOATS, ids=label)
def test_dtype_is_that_of_the_source(dtype, device):
    q = quantize(varied(2, 3, 40, dtype=dtype).to(device), "nvfp4", per_row=True)
    leaves, spec = pytree.tree_flatten(q)
    rebuilt = pytree.tree_unflatten(leaves, pytree.treespec_loads(pytree.treespec_dumps(spec)))
    for each in (q, q.to(device), q.cpu(), rebuilt, copy.deepcopy(q), save_and_load(q)):
        assert (each.dtype, each.ndim, each.dequantize().dtype) == (dtype, 3, torch.float32)
        assert_same_bits(each, q)
    assert BlockScaledTensor.from_plain(q.data, q.scales, "nvfp4").dtype == torch.bfloat16
    assert BlockScaledTensor(*leaves, "nvfp4", 40).dtype == torch.bfloat16


@pytest.mark.gpu
def test_cuda_and_cpu():
    q = quantize(varied(3, 40, dtype=torch.float16), "nvfp4", per_row=True)
    for moved, where in ((q.cuda(), "cuda"), (q.cuda(0), "cuda"), (q.cuda().cpu(), "cpu")):
        assert {part.device.type for part in (moved.data, moved.scales, moved.global_scale)} == {where}
        assert moved.dtype == torch.float16
        assert_same_bits(moved, q)


def save_and_load(q, **options):
    file = io.BytesIO()
    torch.save({"weight": q}, file)
    file.seek(0)
    return torch.load(file, weights_only=True, **options)["weight"]


@formats
@pytest.mark.parametrize(
    "duplicate",
    [save_and_load, copy.deepcopy, lambda q: pickle.loads(pickle.dumps(q))],
    ids=["torch.save", "deepcopy", "pickle"],
)
@pytest.mark.parametrize("shape", [(2, 130, 75), (33,), (0, 32)], ids=label)
def test_copies(format, duplicate, shape, device):
    x = varied(*shape)
    q, expected = duplicate(quantize(x.to(device), format)), quantized.quantize(x, format)
    assert q.data.device.type == device
    expected.check(q)
    assert_identical(q.dequantize().double().cpu(), expected.dequantize())


@formats
def test_load_onto_another_device(format, device):
    a, b = quantized.exact_operands(5, 133, 96, (format, format), device)
    loaded = save_and_load(b.tensor("cpu"), map_location=device)
    quantized.check_result(gemm(a.tensor(), loaded), quantized.product(a, b))


def saved_source():
    """What the saved file was quantized from. Every value is exact, so this is the same on any machine."""
    return ((torch.arange(2 * 3 * 75) * 37 % 101 - 50) * (1 + torch.arange(2 * 3 * 75) // 40) / 8).view(
        2, 3, 75
    )


@formats
def test_a_file_from_the_first_version_loads(format, device):
    """Never write this file again: a new version gets a file of its own."""
    q = torch.load(SAVED, weights_only=True, map_location=device)[format]
    expected = quantized.quantize(saved_source(), format)
    expected.check(q)
    assert_identical(q.dequantize().double().cpu(), expected.dequantize())


def version_2_contents():
    """By name: the bytes and the dtype of each tensor in the file."""
    x = saved_source()
    by_matrix = quantized.quantize(x, "mxfp4")
    by_matrix.global_scale = torch.tensor([0.75, 3.0]).view(2, 1, 1)
    one = quantized.quantize(x, "mxfp8")
    one.global_scale = 1.5
    return {
        "rows": (quantized.quantize_rows(x, "nvfp4"), torch.float32),
        "matrices": (by_matrix, torch.bfloat16),
        "one": (one, torch.bfloat16),
        "float16": (quantized.quantize(x, "mxfp8_e5m2"), torch.float16),
    }


def test_a_file_from_the_second_version_loads(device):
    """Never write this file again either."""
    loaded = torch.load(SAVED_V2, weights_only=True, map_location=device)
    for name, (expected, dtype) in version_2_contents().items():
        expected.check(loaded[name])
        assert loaded[name].dtype == dtype
        assert loaded[name].__getstate__()["version"] == 2
        assert_identical(loaded[name].dequantize().double().cpu(), expected.dequantize())


@formats
def test_a_tensor_of_version_1_is_written_in_version_2(format):
    state = torch.load(SAVED, weights_only=True)[format].__getstate__()
    assert (state["version"], state["dtype"]) == (2, "bfloat16")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"version": 3}, RuntimeError, "a newer gemm-amax.*version 3"),
        ({"version": None}, ValueError, "version number"),
        ({"version": "2"}, ValueError, "version number"),
        ({"dtype": None}, ValueError, "'dtype' in version 2"),
        ({"dtype": "int8"}, ValueError, "dtype: .*int8"),
        ({"scales": None}, ValueError, "'scales' in version 2"),
        ({"scales": torch.ones(4, 2, dtype=torch.uint8)}, ValueError, "scales: expected shape"),
        ({"data": [1]}, ValueError, "data: expected a torch.Tensor"),
        ({"format": "int4"}, ValueError, "format: .*int4"),
        ({"k": 35}, ValueError, "k: .*17 bytes, got 35"),
        ({"k": 33.0}, ValueError, "k: "),
        ({"global_scale": torch.ones(3, 1)}, ValueError, r"global_scale: .*\(4, 1\)"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(change, error, message):
    state = quantize(varied(4, 33), "nvfp4", per_row=True).__getstate__() | change
    q = quantize(varied(2, 64), "mxfp8")
    with pytest.raises(error, match=message):
        q.__setstate__({key: value for key, value in state.items() if value is not None})
    quantized.quantize(varied(2, 64), "mxfp8").check(q)


def test_importing_the_package_is_all_that_loading_needs():
    script = "import sys, torch, gemm_amax; print(*torch.load(sys.argv[1], weights_only=True)['nvfp4'].shape)"
    assert python("-c", script, SAVED).split() == ["2", "3", "75"]


@formats
def test_safetensors_by_the_plain_parts(format, device, tmp_path):
    x = varied(133, 96)
    q = quantize(x.to(device), format)
    parts = {"data": q.data, "scales": q.scales, "global_scale": q.global_scale}
    path = tmp_path / "weight.safetensors"
    safetensors.torch.save_file({name: part for name, part in parts.items() if part is not None}, path)
    loaded = BlockScaledTensor.from_plain(**safetensors.torch.load_file(path, device), format=format)
    quantized.quantize(x, format).check(loaded)


def zeros(*shape, dtype=torch.uint8):
    return torch.zeros((*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"format": "int4"}, "format"),
        ({"data": zeros(4, 32, dtype=E4M3)}, "data"),
        ({"data": zeros(4, 32, dtype=torch.bfloat16)}, "data"),
        ({"data": [[0]]}, "data"),
        ({"format": "mxfp8", "data": zeros(4, 128, dtype=E5M2)}, "data"),
        ({"scales": zeros(4, 2)}, "scales"),
        ({"scales": zeros(4, 5)}, "scales"),
        ({"scales": zeros(3, 4)}, "scales"),
        ({"scales": zeros(512)}, "scales"),
        ({"scales": zeros(4, 4, dtype=E8M0)}, "scales"),
        ({"scales": zeros(4, 4, dtype=torch.float32)}, "scales"),
        ({"scales": zeros(4, 4).to("meta")}, "scales"),
        ({"global_scale": torch.ones(2)}, "global_scale"),
        ({"global_scale": "1"}, "global_scale"),
        ({"global_scale": torch.ones(4)}, "global_scale"),
        ({"global_scale": torch.ones(4, 4)}, "global_scale"),
        ({"global_scale": torch.ones(3, 1)}, "global_scale"),
        ({"global_scale": torch.ones(1, 4, 1)}, "global_scale"),
        ({"global_scale": torch.ones(4, 1, dtype=torch.int32)}, "global_scale"),
    ],
)
def test_from_plain_refusals(change, name):
    arguments = {"data": zeros(4, 32, dtype=E2M1), "scales": zeros(4, 4), "format": "nvfp4"} | change
    with pytest.raises(ValueError, match=rf"^{name}\b"):
        BlockScaledTensor.from_plain(**arguments)


@pytest.mark.parametrize("dtype", [torch.int32, E4M3], ids=label)
def test_dequantize_refuses_other_types(dtype):
    with pytest.raises(ValueError, match=rf"^dtype\b.*{label(dtype)}"):
        quantize(torch.ones(32), "mxfp8").dequantize(dtype)


@pytest.mark.parametrize("shape", [(1, 1), (129, 5), (256, 8), (3, 130, 7), (2, 2, 5, 4)], ids=label)
def test_blocked_layout(shape, device):
    *leading, rows, columns = shape
    count = math.prod(leading)
    plain = (torch.arange(math.prod(shape), device=device) % 251 + 1).to(torch.uint8).view(shape)
    offsets = oracle.scale_offsets(rows, columns, device)
    size = math.ceil(rows / 128) * math.ceil(columns / 4) * 512
    expected = torch.zeros(count, size, dtype=torch.uint8, device=device)
    expected[:, offsets] = plain.view(count, rows, columns)
    for view in (plain, plain.mT.contiguous().mT):
        assert_same_bits(to_blocked(view.view(E8M0)), expected.flatten().view(E8M0))

    expected[expected == 0] = 0xFF
    restored = from_blocked(expected.flatten().view(E4M3), rows, columns)
    assert restored.dtype == E4M3
    assert_identical(bits(restored), plain.view(count, rows, columns) if leading else plain)


def test_blocked_refusals():
    with pytest.raises(ValueError, match=r"^scales\b"):
        to_blocked(zeros(16))
    with pytest.raises(ValueError, match=r"^blocked\b"):
        from_blocked(zeros(512), 129, 4)


@formats
def test_quantized_parts_feed_the_operator(format, device):
    a, b = (quantize(varied(rows, 256, seed=rows).to(device), format) for rows in (130, 48))
    elements = [bits(q.data)[None].permute(1, 2, 0).view(q.data.dtype) for q in (a, b)]
    scales = [to_blocked(q.scales).view(1, math.ceil(q.shape[0] / 128), -1, 32, 4, 4) for q in (a, b)]
    c, amax = gemm_amax.gemm_amax_wrapper(*elements, *scales, sf_vec_size=FORMATS[format].block)
    expected = quantized.read(a).values() @ quantized.read(b).values().T
    quantized.check_within(BOUND, (c[:, :, 0], amax.reshape(())), expected)
