"""The library's public entries, applied to a `Problem`."""

import contextlib
import itertools
import math
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch

from api_base.occupancy import resident_clusters
from gemm_amax import GemmAmax, GemmAmaxSm90, GemmAmaxSm100, _routes, gemm_amax_wrapper
from gemm_amax._core import plan
from gemm_amax._core.cost import Cost, Option
from gemm_amax._core.problem import GemmProblem
from gemm_amax._routes import dense, dequantizing, fp8_block, gemv, narrow, stream_k, transposed, wide

ROOT = Path(__file__).resolve().parents[2]


def native_class():
    """The class of the GPU at hand."""
    return GemmAmaxSm90 if torch.cuda.get_device_capability()[0] == 9 else GemmAmaxSm100


def compiled(problem, cls=GemmAmax, **options):
    op = cls(*problem.tensors, sf_vec_size=problem.format.block, **options)
    assert op.check_support() is True
    op.compile()
    return op


def run(problem, cls=GemmAmax, **options):
    """The whole life cycle, into the problem's own C and amax."""
    compiled(problem, cls, **options).execute(*problem.tensors)
    return problem


def wrap(problem, wrapper=gemm_amax_wrapper, **options):
    case = problem.case
    return wrapper(
        *problem.inputs,
        c_major=case.c_major,
        c_dtype=case.c_dtype,
        sf_vec_size=problem.format.block,
        **options,
    )


def forget_plans():
    plan.remember.cache_clear()


@contextlib.contextmanager
def _offering(change):
    """On any GPU, a product's candidates are `change(kind, the usual ones)`."""
    with contextlib.ExitStack() as stack:
        for arch in _routes.TABLE.keys() - {"cpu"}:
            stack.enter_context(_routes.replaced(arch, GemmProblem, change))
        yield


class _Steered(NamedTuple):
    """A candidate whose cost is `steer(its own cost, problem, device)`, for the sizes that it takes."""

    candidate: Any
    steer: Any

    def __getattr__(self, name):
        return getattr(self.candidate, name)

    def least(self, problem, device):
        return -math.inf

    def cost(self, problem, device):
        cost = self.candidate.cost(problem, device)
        return cost and self.steer(cost, problem, device)


# Hopper's kernels that small products would never get. The names of each, the most wanted first.
LARGE_KERNELS = {
    "dense": ("dense fast", "dense", "dense deepspeed"),
    "wide": ("wide fast", "wide"),
}


def preferring(kernel):
    """Send every product through this kernel, if it can take it."""
    names = LARGE_KERNELS[kernel]

    def favoured(candidate):
        if (name := candidate.name.removeprefix("fused ")) not in names:
            return candidate
        head_start = 1e9 * (len(names) - names.index(name))
        return _Steered(candidate, lambda cost, *_: cost._replace(time=cost.time - head_start))

    return _offering(lambda kind, usual: list(map(favoured, usual)))


@contextlib.contextmanager
def on_the_wide_kernel(tile_tokens, clusters, way):
    """As if the GPU held so many clusters. `way` is an index into the ways of sharing the last wave."""

    def steer(cost, problem, device):
        m, n, k, l = problem.sizes
        tiles, pairs = math.ceil(m / tile_tokens), math.ceil(n / 256)
        grid = stream_k.Grid(tiles, pairs, math.ceil(k / 128), tiles * pairs * l)
        sharing = list(stream_k.sharings(grid, clusters, lead=1))[way]
        return Cost(0.0, [Option(0.0, (grid, sharing, clusters))])

    def change(kind, usual):
        own = [each for each in usual if each.name.removeprefix("fused ") in LARGE_KERNELS["wide"]]
        steered = [_Steered(each, steer) for each in own if each.tile == tile_tokens]
        return steered + [each for each in usual if each not in own]

    with _offering(change), preferring("wide"):
        yield


@contextlib.contextmanager
def only_route(name, tile=None, splits=None):
    """On any GPU, only the candidates of this name take a product, and at least one product must meet them.

    A name for basic products leaves all others alone, and the other way round. So it is with transposed
    weights. `matmul_fp8` is always left alone.
    """
    is_for_basic, met = not name.startswith(("grouped", "fused")), []

    def steer(cost, problem, device):
        met.append(problem)
        schedule = splits(problem, device) if callable(splits) else splits
        return cost if schedule is None else Cost(0.0, [Option(0.0, schedule)])

    def change(kind, usual):
        if (
            kind.is_basic != is_for_basic
            or kind.b.is_transposed != ("transposed" in name)
            or kind.b.deepspeed
        ):
            return usual
        routes = (gemv.candidates, dense.candidates, narrow.candidates, narrow.on_mma_sync, wide.candidates)
        routes = (
            [transposed.on_sm100]
            if kind.b.is_transposed
            else (*routes, narrow.stacked, dequantizing.candidates)
        )
        others = (each for route in routes for each in route(kind))
        own = [each for each in usual if each.name == name] or [each for each in others if each.name == name]
        return [_Steered(each, steer) for each in own if tile is None or each.tile == tile]

    with _offering(change):
        yield
    assert met, f"no product met {name}"


def on_the_scaled_kernel(width, cluster, way=0, name="scaled"):
    """`way` is an index into the ways of sharing the last wave. 0 is not to."""

    def schedule(problem, device):
        grid = fp8_block.grid_of(dense.schedule(problem.sizes, width, cluster, device), problem.sizes)
        return cluster, list(stream_k.sharings(grid, resident_clusters(device, cluster), lead=1))[way]

    return only_route(name, width, schedule)


@contextlib.contextmanager
def choosing_experts():
    """A layer of experts has only the kernels that take the router's choices as they come."""
    with _offering(lambda kind, usual: usual if kind.groups and kind.groups.choices else []):
        yield


def hoppers_grouped_kernels():
    """A name, a tile, and the kinds of a and b. Those on mma.sync run there too."""
    mixed = [(torch.bfloat16, "nvfp4"), (torch.float16, "mxfp8"), ("mxfp8", "mxfp4")]
    fast = [("mxfp8", "mxfp4"), ("mxfp8", "mxfp8")]
    for name, tiles, pairs in (
        ("narrow", (8, 16, 32, 48, 64), [mixed[0], (torch.float16, "nvfp4"), mixed[2], mixed[0], mixed[1]]),
        ("narrow paired", (8, 8), mixed[::2]),
        ("narrow in place", (8, 8), [(torch.bfloat16, "mxfp4"), (torch.bfloat16, "mxfp8")]),
        ("narrow in place paired", (8,), [(torch.bfloat16, "nvfp4")]),
        ("narrow, mma.sync", (16, 8, 32), mixed),
        ("stacked", (128,) * 3, [mixed[0], (torch.bfloat16, "mxfp8"), mixed[2]]),
        ("wide", (288,) * 3, [(torch.bfloat16, "mxfp8"), ("nvfp4", "nvfp4"), (torch.float16, "mxfp4")]),
        ("narrow fast", (64, 64), fast),
        ("wide fast", (288, 288), fast),
        ("narrow fast paired", (64, 64), [("mxfp4", "mxfp4"), ("mxfp8", "mxfp8")]),
    ):
        yield from ((f"grouped {name}", tile, pair) for tile, pair in zip(tiles, itertools.cycle(pairs)))


def python(*arguments, cwd=ROOT, launcher=(), **environment):
    """Run Python in a new process that inherits this one's environment, and return what it printed."""
    command = [*launcher, sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, f"{command} failed:\n{done.stdout[-6000:]}\n{done.stderr[-6000:]}"
    return done.stdout
