"""Each problem's steps on each described GPU."""

import multiprocessing
import re
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from tools.fingerprint import tree
from tools.fingerprint.memory import Memory, Unexecuted
from tools.fingerprint.problems import Problem, problems
from tools.fingerprint.recorder import Recorder
from tools.fingerprint.steps import Steps


class Gpu(NamedTuple):
    arch: str
    sm_count: int
    memory_rate: float  # in bytes a µs


GPUS = {
    "H100": Gpu("sm_90a", 132, 3.35e6),
    "H200": Gpu("sm_90a", 132, 4.8e6),
    "SM100": Gpu("sm_100a", 148, 8e6),
    "SM103": Gpu("sm_103a", 160, 8e6),
    "SM120": Gpu("sm_120a", 170, 1.79e6),
    "SM121": Gpu("sm_121a", 48, 0.273e6),
}


def _steps(problem: Problem, memory: Memory, recorder: Recorder) -> Steps:
    """A refusal is a step too, known by its type. The last step says where the results lie."""
    memory.reset()
    with Unexecuted(memory, lambda name, values: None):
        call = problem()
    memory.forget_names()
    for name, given in call.keywords.items():
        for index, tensor in enumerate(filter(torch.is_tensor, tree_leaves(given))):
            memory.describe(tensor, f"{name}.{index}" if index else name)
    steps = recorder.steps = []
    try:
        with Unexecuted(memory, recorder.note_operator):
            results = call()
    except (ValueError, NotImplementedError) as error:
        return [*steps, {"refused": type(error).__name__, "label": str(error)}]
    return [*steps, {"results": [memory.describe(each) for each in tree_leaves(results) if each is not None]}]


def _record(gpu: Gpu, libraries: Mapping[str, Path], wanted: str) -> dict[str, Steps]:
    torch.set_num_threads(1)
    memory = Memory()
    recorder = Recorder(libraries, memory)
    tree.pretend(*gpu, libraries, memory.allocate, lambda label: recorder.steps.append({"left_out": label}))
    plans = {}
    for label, problem in problems():
        if re.search(wanted, label):
            try:
                plans[label] = _steps(problem, memory, recorder)
            except Exception as error:
                raise RuntimeError(f"{label} failed on {gpu.arch}") from error
    return plans


def record(libraries: Mapping[str, Mapping[str, Path]], wanted: str) -> dict[str, dict[str, Steps]]:
    """By GPU and label, for the architectures in `libraries`. Each GPU takes a process of its own."""
    gpus = {name: gpu for name, gpu in GPUS.items() if libraries.get(gpu.arch)}
    jobs = [(gpu, libraries[gpu.arch], wanted) for gpu in gpus.values()]
    pools = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in jobs]
    try:
        futures = [pool.submit(_record, *job) for pool, job in zip(pools, jobs, strict=True)]
        return {name: future.result() for name, future in zip(gpus, futures, strict=True)}
    finally:
        for pool in pools:
            pool.shutdown()
