"""One launch: its limits, and the random order in which its warps and its asynchronous work advance."""

import itertools
import math
import random
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tools.ptx_interpreter import instructions
from tools.ptx_interpreter.faults import Fault, Kind, Relaxed, require
from tools.ptx_interpreter.machine import Cluster, Cta
from tools.ptx_interpreter.memory import RANK_SHIFT, SHARED_START, GlobalMemory
from tools.ptx_interpreter.ordering import EARLIER_GRIDS
from tools.ptx_interpreter.parser import SPECIAL_REGISTERS, Kernel
from tools.ptx_interpreter.warp import JUNK, LANES, Warp, constant

Shape = tuple[int, ...]  # (x, y, z)

MAX_THREADS = 1024
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_SHARED_BYTES = 227 * 1024
DEFAULT_SHARED_BYTES = 48 * 1024
PORTABLE_CLUSTER, LARGEST_CLUSTER = 8, 16
MAX_STEPS = 3_000_000  # of one cluster; more is taken for an endless loop


@dataclass(frozen=True)
class Launch:
    grid: Shape
    block: Shape
    parameters: bytes
    cluster: Shape = (1, 1, 1)
    shared_bytes: int = 0
    shared_limit: int = DEFAULT_SHARED_BYTES  # cudaFuncAttributeMaxDynamicSharedMemorySize
    large_clusters: bool = False  # cudaFuncAttributeNonPortableClusterSizeAllowed
    starts_early: bool = False  # programmatic stream serialization


@dataclass
class Trace:
    """What a launch did, so that a test can tell whether it reached the case it was written for."""

    launch: Launch
    executed: Counter[str] = field(default_factory=Counter)  # by opcode, once for a warp
    most_phases: int = 0  # of any mbarrier

    def count(self, *parts: str) -> int:
        return sum(count for opcode, count in self.executed.items() if all(p in opcode for p in parts))


def _check(kernel: Kernel, launch: Launch) -> None:
    threads, ctas = math.prod(launch.block), math.prod(launch.cluster)
    require(0 < threads <= MAX_THREADS, f"a block of {launch.block}")
    require(threads % LANES == 0, "a block that ends in part of a warp", Kind.UNKNOWN)
    required = (*kernel.directives.get("reqntid", launch.block), 1, 1)[:3]
    require(launch.block == required, f"a block of {launch.block} where .reqntid is {required}")
    require(threads <= math.prod(kernel.directives.get("maxntid", launch.block)), "a block beyond .maxntid")
    largest = LARGEST_CLUSTER if launch.large_clusters else PORTABLE_CLUSTER
    require(0 < ctas <= largest, f"a cluster of {ctas} CTAs where {largest} are allowed")
    for size, step, limit in zip(launch.grid, launch.cluster, MAX_GRID, strict=True):
        require(0 < size <= limit and size % step == 0, f"a grid of {launch.grid} in {launch.cluster}s")
    limit = min(launch.shared_limit, MAX_SHARED_BYTES)
    require(launch.shared_bytes <= limit, f"{launch.shared_bytes} bytes of shared memory, above {limit}")


def _registers(kernel: Kernel, launch: Launch, place: Shape, cta: Cta, warp: int) -> list[np.ndarray]:
    lanes = np.arange(LANES)
    inside = np.array(np.unravel_index(cta.rank, launch.cluster, order="F"))
    vectors: dict[str, Any] = {
        "tid": np.unravel_index(warp * LANES + lanes, launch.block, order="F"),
        "ntid": launch.block,
        "ctaid": np.multiply(place, launch.cluster) + inside,
        "nctaid": launch.grid,
        "clusterid": place,
        "nclusterid": np.floor_divide(launch.grid, launch.cluster),
        "cluster_ctaid": inside,
        "cluster_nctaid": launch.cluster,
    }
    special = {f"%{name}.{axis}": v[i] for name, v in vectors.items() for i, axis in enumerate("xyz")}
    special["%cluster_ctarank"], special["%cluster_nctarank"] = cta.rank, math.prod(launch.cluster)
    special["%laneid"], special["dynamic shared memory"] = lanes, (cta.rank << RANK_SHIFT) + SHARED_START
    registers = [constant(JUNK, bits) for bits in kernel.register_bits]
    registers[: len(special)] = [np.full(LANES, special[name], np.uint32) for name in SPECIAL_REGISTERS]
    return registers


def _deadlock(warps: list[Warp]) -> Fault:
    stuck = [(warp, warp.code[p.position].line, p.wait) for warp in warps for p in warp.paths if p.wait]
    waits = "".join(f"\n  {warp} waits for {wait.reason} at {line}" for warp, line, wait in stuck[:24])
    return Fault(Kind.DEADLOCK, f"no warp can go on{waits}").at(stuck[0][1])


def _run_cluster(cluster: Cluster, warps: list[Warp], trace: Trace) -> None:
    """Some warps are made far slower than others, so that each gets to run ahead in some schedule."""
    rng, steps = cluster.rng, 0
    eagerness = {warp: rng.choice((0.05, 0.3, 1.0)) for warp in warps}
    promptness = rng.choice((0.0, 0.1, 0.5))
    while warps := [warp for warp in warps if warp.live]:
        ready = [warp for warp in warps if warp.runnable()]
        rng.shuffle(ready)
        for warp in [warp for warp in ready if rng.random() < eagerness[warp]] or ready[:1]:
            stint = rng.choice((3, 30, 300))
            warp.run(stint, trace.executed)
            steps += stint
            if steps > MAX_STEPS and warp.paths:
                line = warp.code[warp.paths[0].position].line
                raise Fault(Kind.DEADLOCK, "the kernel does not end").at(line, f"in {warp}")
        if not ready or rng.random() < promptness:
            progress = cluster.run_tasks(share=rng.random())
            if not ready and not progress:
                raise _deadlock(warps)
    while cluster.run_tasks(share=0.5):  # stores to global memory may outlive their CTA
        pass
    phases = [barrier.phase for cta in cluster.ctas for barrier in cta.mbarriers.values()]
    trace.most_phases = max([trace.most_phases, *phases])


def run(
    kernel: Kernel, launch: Launch, memory: GlobalMemory, seed: int = 0, relaxed: Relaxed = Relaxed.NOTHING
) -> Trace:
    """Run a grid to its end, or raise a `Fault`."""
    code = instructions.bind(kernel)
    _check(kernel, launch)
    rng, trace = random.Random(seed), Trace(launch)
    counts = [size // step for size, step in zip(launch.grid, launch.cluster, strict=True)]
    places = list(itertools.product(*map(range, counts)))
    knows = 0 if launch.starts_early else EARLIER_GRIDS
    memory.overlap.begin_launch(launch.starts_early)
    # A cluster that waits for another's flag relies on those of lower numbers having started.
    waits = any(op.opcode.startswith("ld.acquire") for op in code)
    for place in places if waits else rng.sample(places, len(places)):
        size = math.prod(launch.cluster)
        cluster = Cluster(size, launch.shared_bytes, launch.parameters, memory, relaxed, rng)
        warps = [
            Warp(cluster, cta, i, code, _registers(kernel, launch, place, cta, i), knows | cta.started)
            for cta in cluster.ctas
            for i in range(math.prod(launch.block) // LANES)
        ]
        with np.errstate(all="ignore"):
            _run_cluster(cluster, warps, trace)
    memory.overlap.end_launch()
    return trace
