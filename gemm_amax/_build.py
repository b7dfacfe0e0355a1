"""Filling the kernel cache ahead of time, on all cores."""

import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from tqdm import tqdm

from api_base import cache
from api_base.device import CPU
from api_base.kernel import KernelConfig
from gemm_amax._routes import TABLE, all_kernels

ARCHS = [arch for arch in TABLE if arch != CPU]


def missing_kernels(arch: str, root: Path) -> list[KernelConfig]:
    return [config for config in all_kernels(arch) if not cache.find(config, arch, root)]


def build(archs: Sequence[str], root: Path) -> int:
    """Returns how many kernels had to be built."""
    cache.clear_debris(root)
    missing = [(config, arch) for arch in archs for config in missing_kernels(arch, root)]
    # Processes, because the DSL traces one kernel at a time in each.
    pool = ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"))
    try:
        builds = [pool.submit(cache.ensure, config, arch, root) for config, arch in missing]
        for done in tqdm(as_completed(builds), total=len(builds), unit="kernel", disable=not builds):
            done.result()
    finally:
        pool.shutdown(cancel_futures=True)
    return len(missing)
