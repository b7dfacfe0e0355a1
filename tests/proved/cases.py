"""Small products, each of which takes the kernel down another path."""

from gemm_amax_kernels.config.arguments import Sizes
from gemm_amax_kernels.config.formats import BF16, E2M1, E4M3, E5M2, F16, F32, MXFP4, MXFP4_16, MXFP8, NVFP4
from gemm_amax_kernels.config.gemm import Epilogue
from gemm_amax_kernels.config.schedulers import Scheduler
from gemm_amax_kernels.config.tcgen05 import Tcgen05Config
from tools.proof.case import Case, GroupedCase, SplitCase


def case(blocking, output, tile, mnk, l=1, majors="kk", **options):
    return Case(
        Tcgen05Config(blocking, output, *tile, *(m == "k" for m in majors)), Sizes(*mnk, l), **options
    )


def wrapping(blocking, output, tile, mn, **options):
    """K is one stage longer than the ring."""
    config = Tcgen05Config(blocking, output, *tile)
    return Case(config, Sizes(*mn, (config.stages + 1) * config.tile_k, 1), **options)


def swapped(blocking, tokens):
    return Tcgen05Config(blocking, None, 128, tokens, scheduler=Scheduler.SPLIT_K)


def grouped(blocking, *tile):
    return Tcgen05Config(blocking, None, *tile, scheduler=Scheduler.STATIC_GROUPED, epilogue=Epilogue.FUSED)


WITH_C = {
    "nvfp4": case(NVFP4, BF16, (128, 128), (128, 128, 256)),
    "mxfp4": case(MXFP4, F16, (128, 128), (128, 128, 256)),
    "mxfp4_blocks_of_16": case(MXFP4_16, F32, (128, 128), (128, 128, 256)),
    "mxfp8": case(MXFP8, E4M3, (128, 128), (128, 128, 128)),
    "mxfp8_mixed_and_transposed": case(
        MXFP8, BF16, (128, 256), (128, 256, 128), majors="mn", fp8_types=(E5M2, E4M3)
    ),
    "ragged": case(MXFP8, E5M2, (128, 128), (100, 112, 160)),
    "batch": case(MXFP8, F32, (128, 128), (128, 128, 128), l=2),
    "wrapping_ring": wrapping(NVFP4, BF16, (128, 128), (128, 128)),
    "multicast": case(NVFP4, BF16, (128, 128), (256, 256, 256), cluster=(2, 2)),
    "cta_outside_c": case(MXFP8, BF16, (128, 128), (128, 128, 128), cluster=(2, 1)),
    "two_clusters": case(MXFP8, BF16, (128, 128), (128, 256, 128), clusters=2),
    "three_tiles_on_a_cta": case(MXFP8, BF16, (128, 128), (384, 128, 128)),
    "overlapping_accumulators": case(NVFP4, BF16, (128, 256), (256, 256, 256)),
    "pair": case(MXFP8, BF16, (256, 128), (256, 128, 128), majors="mn", cluster=(2, 1)),
    "pairs_with_multicast": case(MXFP8, BF16, (256, 128), (512, 128, 128), cluster=(4, 1)),
    "pair_with_overlapping_accumulators": case(NVFP4, BF16, (256, 256), (512, 256, 256), cluster=(2, 1)),
    "split_k": SplitCase(swapped(MXFP8, 128), Sizes(3, 128, 256, 1), splits=2),
}

WITHOUT_C = {
    # A binding's elements are whole bytes, and its reference has no fp4 type.
    "fp4_output": case(NVFP4, E2M1, (128, 128), (256, 128, 256)),
    # sentryward cannot fold an MMA in which some elements are the zeros that TMA filled in.
    "k_ends_inside_an_mma": case(NVFP4, BF16, (128, 128), (128, 128, 96)),
    # The reference is the plain product. Two tiles, so that the table of terms is rewritten.
    "alpha_and_bias": case(MXFP8, BF16, (128, 128), (256, 128, 128), with_terms=True),
    # Left without C to save time.
    "wrapping_ring_with_multicast": wrapping(MXFP8, BF16, (128, 128), (256, 128), cluster=(2, 1)),
    "wrapping_ring_of_a_pair": wrapping(MXFP8, BF16, (256, 256), (256, 256), cluster=(2, 1)),
    "four_splits_of_two_tiles": SplitCase(swapped(NVFP4, 128), Sizes(19, 136, 1280, 1), splits=4),
    # The reference has no groups. An idle expert, one that starts inside an atom, and unused rows.
    "groups": GroupedCase(grouped(NVFP4, 128, 128), Sizes(9, 96, 256, 3), ends=(3, 3, 7), clusters=2),
    "groups_on_a_pair_with_a_gate_and_scales": GroupedCase(
        grouped(MXFP8, 256, 256), Sizes(135, 192, 128, 2), ends=(130, 134), finishes=True
    ),
}
