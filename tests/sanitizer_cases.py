"""Ragged problems for compute-sanitizer to watch: `python -m tests.sanitizer_cases`.

Operands are built and results checked on the CPU, so the GPU runs little but the library's kernels.
"""

import itertools

import torch

from gemm_amax import GemmAmax, gemm_amax_wrapper
from tests.cases import Case, copy_to
from tests.oracle import E2M1, E4M3, E5M2

CASES = [
    Case(261, 276, 208, 2),
    Case(272, 144, 75, 2, majors="mn", c_dtype=torch.bfloat16, c_major="m"),
    Case(144, 261, 48, 1, "mxfp8_e5m2", majors="mk", c_dtype=E5M2, c_major="m"),
    Case(133, 272, 80, 1, "e4m3_e5m2", majors="kn", c_dtype=E4M3),
    Case(144, 272, 130, 1, "e5m2_e4m3", majors="mn", c_dtype=torch.float16),
    Case(261, 288, 96, 2, "mxfp4", c_dtype=E2M1),
    Case(132, 259, 160, 1, "mxfp4_block16", c_major="m"),
    Case(133, 264, 608, 1, "nvfp4", c_dtype=torch.bfloat16),  # wraps around the pipeline's stages
    Case(1, 4, 32, 1, "nvfp4"),
    Case(5, 8, 32, 150, "mxfp4", c_dtype=torch.bfloat16),  # more tiles than multiprocessors
    Case(5, 8, 16, 150, c_dtype=torch.float16),
    Case(5, 8, 0),
]
CONFIGS = list(itertools.product([(128, 128), (128, 256)], [(1, 1), (2, 1), (1, 2)]))


def main():
    for index, (case, (tile, cluster)) in enumerate(zip(CASES, itertools.cycle(CONFIGS))):
        print(case, tile, cluster, flush=True)
        problem = case.build("cpu")
        tensors = [copy_to(tensor, "cuda") for tensor in problem.tensors]
        options = {"mma_tiler_mn": tile, "cluster_shape_mn": cluster, "sf_vec_size": problem.format.block}
        GemmAmax(*tensors, **options, dlpack=False if index % 2 else None)(*tensors)
        problem.c, problem.amax = (copy_to(tensor, "cpu") for tensor in tensors[4:])
        problem.check()

    # The wrapper also sets up amax, and its C has no guard bytes behind it.
    problem = CASES[0].build("cpu")
    result = gemm_amax_wrapper(*(copy_to(tensor, "cuda") for tensor in problem.inputs))
    problem.check_result(*(copy_to(tensor, "cpu") for tensor in result))
    print("all results right")


if __name__ == "__main__":
    main()
