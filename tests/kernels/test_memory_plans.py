"""Shared- and tensor-memory plans, which are plain arithmetic."""

import itertools

import pytest

from gemm_amax._routes import all_kernels
from gemm_amax_kernels.config.formats import BF16, MXFP4, MXFP8, NVFP4
from gemm_amax_kernels.config.gemm import GemmConfig
from gemm_amax_kernels.config.narrow import SUMS_PITCH
from gemm_amax_kernels.config.tcgen05 import Tcgen05Config
from gemm_amax_kernels.config.wide import NOTE_BYTES, NOTES, WideConfig

CAPACITY = 232448  # bytes of shared memory that one CTA can have, on both architectures


def gemms(arch, **wanted):
    found = [config for config in all_kernels(arch) if isinstance(config, GemmConfig)]
    found = [
        config for config in found if all(getattr(config, name) == each for name, each in wanted.items())
    ]
    assert found
    return found


TCGEN05 = gemms("sm_100a", mainloop="tcgen05")


def test_blackwell_takes_all_the_stages_that_fit():
    for config in TCGEN05:
        assert config.stages >= 3
        assert (
            config.shared_bytes <= CAPACITY < config.shared_bytes + config.element_bytes + config.scale_bytes
        )
        barriers = 2 * (config.stages + config.tensor_memory.handover_stages)
        assert config.control_offset + 8 * barriers + 4 <= config.shared_bytes


def test_the_swapped_kernels_sums_fit_in_its_stages():
    configs = [config for config in TCGEN05 if config.is_swapped]
    assert configs
    assert all(config.tile_tokens * SUMS_PITCH <= config.staging_offset for config in configs)


def test_hopper_takes_all_the_stages_that_fit():
    configs = gemms("sm_90a", mainloop="dense")
    for config in configs:
        assert config.shared_bytes <= CAPACITY < config.shared_bytes + config.stage_bytes
        assert config.barrier_offset + 16 * config.stages <= config.shared_bytes


def test_the_scaled_kernel_has_four_stages_and_room_for_its_notes():
    for config in gemms("sm_90a", mainloop="scaled"):
        assert config.stages >= 4
        assert config.shared_bytes <= CAPACITY < config.shared_bytes + config.stage_bytes + config.scale_pitch
        notes, words = 4 * (16 + 32), 4 * config.consumer_warps
        assert config.barrier_offset + 16 * config.stages + notes + words <= config.shared_bytes


def test_the_streaming_kernel_has_room_for_its_sums_and_its_barriers():
    configs = gemms("sm_90a", mainloop="narrow", is_grouped=False)
    for config in configs:
        assert config.stages >= 4
        assert config.stages % config.consumer_groups == 0
        assert config.token_bytes // 2 % 1024 == config.weight_bytes % 1024 == 0
        assert config.consumer_groups * config.tile_tokens * SUMS_PITCH <= config.barrier_offset
        barrier_bytes = 16 * config.stages + 8 * config.landings
        assert config.barrier_offset + barrier_bytes <= config.shared_bytes <= CAPACITY


def test_the_wide_kernel_takes_all_the_stages_that_fit_and_aligns_its_tiles():
    configs = gemms("sm_90a", mainloop="wide", is_fused=False)
    for config in configs:
        assert config.stages >= 3
        assert config.shared_bytes <= CAPACITY < config.shared_bytes + config.stage_bytes
        assert (
            config.staging_bytes % 1024 == config.token_bytes // 2 % 1024 == config.weight_bytes % 1024 == 0
        )
        assert config.barrier_offset + 16 * config.stages <= config.shared_bytes
        assert config.consumer_registers % 8 == 0
        assert (
            128 * (config.producer_registers + 2 * config.consumer_registers) <= 384 * 168
        )  # as it is launched


def test_every_slice_that_tma_writes_is_aligned():
    for config, sharers in itertools.product(TCGEN05, (1, 2, 4)):
        assert config.element_bytes % 1024 == config.a_tile.bytes % 1024 == config.staging_offset % 1024 == 0
        assert config.scale_offset % 128 == config.strip_bytes // sharers % 128 == 0
        for tile in (config.a_tile, config.b_tile):
            assert tile.panels * tile.panel_bytes == tile.bytes
            assert tile.panel_bytes // (sharers if config.output else 1) % 1024 == 0
            assert tile.lines <= 256


def test_tensor_memory_is_shared_only_where_the_epilogue_reads_first():
    for config in TCGEN05:
        plan = config.tensor_memory
        first, second = (set(range(start, start + config.tile_n)) for start in (0, plan.second_accumulator))
        scales = [plan.a_scales(atom) + column for atom in range(plan.atoms) for column in range(4)]
        scales += [plan.b_scales(atom) + c for atom in range(plan.atoms) for c in range(4 * config.b_strips)]
        assert len(set(scales)) == len(scales) == plan.scale_columns
        assert max(scales) < 512
        assert not (first | second) & set(scales)
        assert all(plan.a_scales(atom) % 4 == plan.b_scales(atom) % 4 == 0 for atom in range(plan.atoms))
        early = 32 * plan.chunks_before_release
        assert first & second <= set(sorted(first)[-early:]) & set(sorted(second)[:early])
        assert plan.handover_stages == (1 if first & second else 2)


@pytest.mark.parametrize(
    ("blocking", "tile", "stages", "overlap"),
    [
        (MXFP8, (128, 128), 6, 0),  # these three counts are NVIDIA's too
        (MXFP8, (128, 256), 4, 32),
        (MXFP8, (256, 256), 6, 32),
        (MXFP4, (256, 128), 8, 0),
        (NVFP4, (128, 256), 3, 64),
        (NVFP4, (256, 256), 5, 64),
    ],
)
def test_plans_worked_out_by_hand(blocking, tile, stages, overlap):
    config = Tcgen05Config(blocking, BF16, *tile)
    assert (config.stages, config.tensor_memory.overlap) == (stages, overlap)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_120a"])
def test_the_ragged_kernels_keep_their_sums_apart_from_the_stages(arch):
    configs = [each for each in gemms(arch, is_grouped=True) if each.mainloop in ("narrow", "wide")]
    for config in configs:
        assert config.stages >= 3
        assert config.sums_offset % 16 == 0
        assert config.ctas_per_sm * (config.shared_bytes + 1024) <= CAPACITY + 1024
        sums_end = config.sums_offset + config.batch_lines * SUMS_PITCH
        if isinstance(config, WideConfig):
            assert sums_end <= config.staging_bytes
            assert config.staging_bytes % 1024 == 0
            assert 2 * config.box_lines * 128 <= config.staging_bytes // 2 // 1024 * 1024
        else:
            assert (
                config.barrier_offset + 16 * config.stages + 4 * (16 + 32)  # with the ring of notes
                <= config.sums_offset
                < sums_end
                <= config.used_bytes
                <= config.shared_bytes
            )


def test_no_sm_has_room_for_more_than_its_share_of_a_ragged_kernels_ctas():
    configs = [each for each in gemms("sm_90a", is_grouped=True) if each.mainloop in ("narrow", "wide")]
    assert {config.ctas_per_sm for config in configs} == {1, 2}
    for config in configs:
        assert (CAPACITY + 1024) // (config.shared_bytes + 1024) == config.ctas_per_sm


def test_every_kernel_for_sm120_fits_its_shared_memory():
    configs = gemms("sm_120a", mainloop="narrow")
    for config in configs:
        assert config.stages >= 3
        assert config.stages % config.consumer_groups == 0
        assert config.consumer_groups * config.tile_tokens * SUMS_PITCH <= config.barrier_offset
        assert config.shared_bytes <= 99 * 1024


def test_the_kernels_for_sm120s_tensor_cores_have_two_stages_and_aligned_boxes():
    for config in gemms("sm_120a", mainloop="sm120"):
        assert 2 <= config.stages <= config.barrier_bytes // 16
        assert config.staging_offset % 1024 == config.staging_bytes_per_warp % 512 == 0
        assert config.shared_bytes <= 99 * 1024


def test_a_fused_kernels_loader_overwrites_no_note_that_is_still_needed():
    configs = gemms("sm_90a", mainloop="wide", is_fused=True, is_grouped=False)
    for config in configs:
        assert config.stages + 2 <= NOTES
        assert config.messages_offset % NOTE_BYTES == 0
        assert config.shared_bytes <= CAPACITY


def test_the_staging_of_a_wide_kernel_holds_whatever_its_epilogue_leaves():
    configs = gemms("sm_90a", mainloop="wide", is_fused=True)
    assert {config.batch_lines for config in configs} == {48, 64}
    for config in configs:
        assert config.batch_lines * SUMS_PITCH <= config.staging_bytes
        assert config.block_lines * 32 * 4 <= config.staging_bytes // 2  # a warpgroup's blocks of float32
        assert config.stages >= (3 if config.is_grouped else 4)
        assert config.shared_bytes <= CAPACITY
