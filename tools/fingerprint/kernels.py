"""The chosen kernels' libraries, from the kernel cache."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tools.fingerprint import tree
from tools.fingerprint.cubin import Cubin


def chosen(arch: str, only: str) -> dict[str, tree.KernelConfig]:
    return {label: config for label, config in tree.configs(arch).items() if re.search(only, label)}


def libraries(arch: str, only: str) -> dict[str, Path]:
    """By label. Those that the cache lacks are built, on all cores."""
    configs = chosen(arch, only)
    found = {label: tree.find(config, arch) for label, config in configs.items()}
    missing = [configs[label] for label, path in found.items() if path is None]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        builds = pool.map(tree.build, missing, [arch] * len(missing))
        built = iter(list(tqdm(builds, arch, len(missing), unit="kernel", disable=None if missing else True)))
    return {label: path or next(built) for label, path in found.items()}


def describe(library: Path) -> dict[str, Any]:
    return {"facts": Cubin(library.read_bytes()).facts(), "library": str(library)}
