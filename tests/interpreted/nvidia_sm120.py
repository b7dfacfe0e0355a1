"""nvidia-cudnn-frontend's grouped kernel for SM120, rendered for a card of one SM, and its fp4 decoder."""

import importlib.util
import tempfile
from pathlib import Path
from unittest import mock

import cutlass
import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cudnn.gemm.frost import fusion_ir, tile_config
from cudnn.gemm.frost.sm120 import compiler
from cudnn.quantize.nvfp4_qdq.cutedsl.kernels import _decode_e2m1x8_to_f32x8
from cutlass import Constexpr

from tests.interpreted import nvidia
from tests.interpreted.harness import SHARED_BYTES
from tests.support.oracle import E2M1, E4M3, E5M2, E8M0, element_type

NAMES = {E2M1: "fp4_e2m1", E4M3: "fp8_e4m3", E5M2: "fp8_e5m2", E8M0: "fp8_e8m0"}
TILE = "CONFIG_sm120_128x128x128_16x16x32_cluster1x1_warps4x2"


def render(format, sizes):
    m, n, k, experts = sizes
    types, scale, block = (NAMES[format.a], NAMES[format.b]), NAMES[format.scale], format.block
    chain = fusion_ir.FusionChain(
        fusion_ir.MatmulSpec(m, n, k, 1, 1, 1, "k", "k", *types, out_dtype="fp32"),
        output_specs=[fusion_ir.OutputSpec(fusion_ir.gemm_source(0), "fp32")],
        block_scale=fusion_ir.BlockScaleSpec(*types, (1, block), (block, 1), scale, scale, *["F8_128x4"] * 2),
        moe=fusion_ir.MoeSpec(experts),
    )
    config = tile_config.by_name(TILE)
    with (
        mock.patch.object(tile_config, "_sm_smem_budget_bytes", return_value=SHARED_BYTES["sm_12"]),
        mock.patch.object(compiler, "_l2_swizzle_budget_bytes", return_value=2**25),
        mock.patch.object(compiler, "_grid_num_clusters", return_value=1),
    ):
        chunk = compiler._epi_chunk_bytes(chain, config, False)
        snippets = compiler.generate(chain, vec_bytes_epi=chunk, output_elem_bytes=4, drain_hooks=True)
        return compiler._render_block_scale_template(chain, snippets, config)


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.external_counter_reset = True  # or a launch of one thread would zero it
    return module


@cute.jit
def launch(module: Constexpr, layouts: Constexpr, addresses: tuple, stream: CUstream):
    module._host(problem_size(layouts), *nvidia.as_tensors(addresses, layouts), stream)


def problem_size(layouts):
    _, _, a, b, _, _, c = layouts
    (m, n, _), experts = c[1], b[1][2]
    k = a[1][1] * (2 if a[0] is cutlass.Float4E2M1FNx2 else 1)
    return tuple(map(cutlass.Int64, (m, n, k, experts, experts, *a[2], *b[2], *c[2])))


def describe(tensor):
    """It counts packed fp4 in bytes, as torch does."""
    if element_type(tensor.dtype) == E2M1:
        return cutlass.Float4E2M1FNx2, tuple(tensor.shape), tensor.stride()
    return nvidia.describe(tensor)


def run(format, a, b, sfa, sfb, seed, relaxed):
    """One expert, on the operator's tensors. Returns C and the trace."""
    m, n, k = len(a), len(b), a.shape[1] << (format.a == E2M1)
    c = torch.full((1, m, n), torch.nan).permute(1, 2, 0)
    offsets, counter = torch.tensor([0, m], dtype=torch.int32), torch.zeros(64, dtype=torch.int64)
    scales = [each.view(format.scale).view(-1, 1, 1) for each in (sfa, sfb)]
    tensors = (offsets, counter, a, b, *scales, c)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "rendered.py").write_text(render(format, (m, n, k, 1)))
        built = nvidia.build(load(path), tuple(map(describe, tensors)), launch, "sm_120a")
    return c[..., 0], nvidia.interpret(built, tensors, seed, relaxed)


@cute.kernel
def decoding(words: cute.Tensor, values: cute.Tensor):
    lane = cute.arch.lane_idx()
    eight = _decode_e2m1x8_to_f32x8(words[lane])
    for index in cutlass.range_constexpr(8):
        values[lane, index] = eight[index]


@cute.jit
def launch_decoding(_: Constexpr, layouts: Constexpr, addresses: tuple, stream: CUstream):
    decoding(*nvidia.as_tensors(addresses, layouts)).launch(grid=(1, 1, 1), block=(32, 1, 1), stream=stream)


def decode(packed, seed, relaxed):
    """128 bytes of fp4. Returns the values and the trace."""
    tensors = (packed.view(torch.int32), torch.full((32, 8), torch.nan))
    built = nvidia.build(None, tuple(map(describe, tensors)), launch_decoding, "sm_120a")
    return tensors[1].flatten(), nvidia.interpret(built, tensors, seed, relaxed)
