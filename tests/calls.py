"""The library's public entries, applied to a `Problem`."""

import contextlib
import itertools
import math
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch

from gemm_amax import GemmAmax, GemmAmaxSm90, GemmAmaxSm100, _routes, gemm_amax_wrapper
from gemm_amax._core import plan
from gemm_amax._core.route import NEVER
from gemm_amax._routes.ragged import RaggedFast, RaggedInPlace, RaggedNarrow, RaggedWide
from gemm_amax._routes.sm90 import wide_costs
from gemm_amax._routes.sm90.dense import Dense
from gemm_amax._routes.sm90.folding import Folding
from gemm_amax._routes.sm90.groupwise import GroupwiseDense
from gemm_amax._routes.sm90.wide import Wide, WideFast

ROOT = Path(__file__).resolve().parent.parent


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
def _with_new_plans():
    forget_plans()
    try:
        yield
    finally:
        forget_plans()


# Hopper's kernels that small products would never get. The routes of each, the most wanted first.
LARGE_KERNELS = {"dense": (Folding, Dense, GroupwiseDense), "wide": (WideFast, Wide)}


@contextlib.contextmanager
def preferring(kernel):
    """Send every product through this kernel, if it can take it."""

    def favoured(estimate, rank):
        return lambda *arguments: NEVER if estimate(*arguments) == NEVER else rank - 100

    with contextlib.ExitStack() as stack:
        for rank, route in enumerate(LARGE_KERNELS[kernel]):
            stack.enter_context(mock.patch.object(route, "estimate", favoured(route.estimate, rank)))
        stack.enter_context(_with_new_plans())
        yield


@contextlib.contextmanager
def on_the_wide_kernel(tile_tokens, clusters, way):
    """As if the GPU held so many clusters. `way` is an index into the ways of sharing the last wave."""

    def choose(sizes, *others):
        tiles, pairs = math.ceil(sizes.m / tile_tokens), math.ceil(sizes.n / 256)
        grid = wide_costs.Grid(tiles, pairs, math.ceil(sizes.k / 128), tiles * pairs * sizes.l)
        sharing = list(wide_costs.sharings(grid, clusters, lead=1))[way]
        return wide_costs.Choice(0.0, tile_tokens, wide_costs.share_out(grid, sharing, clusters))

    with mock.patch.object(wide_costs, "choose", choose), preferring("wide"):
        yield


@contextlib.contextmanager
def only_route(route):
    """On any GPU, send every problem of its type through this route."""
    with contextlib.ExitStack() as stack:
        for arch in _routes.TABLE.keys() - {"cpu"}:
            stack.enter_context(_routes.only(arch, route))
        yield


@contextlib.contextmanager
def on_the_ragged_kernel(tile_tokens, route=None):
    route = route or RaggedNarrow()
    gemms = route._gemms

    def first_with_that_tile(weights):
        return [config for config in gemms(weights) if config.tile_tokens == tile_tokens][:1]

    with mock.patch.object(route, "_gemms", first_with_that_tile), only_route(route):
        yield


class TwoCrews(RaggedNarrow):
    def _gemms(self, weights):
        return [config for config in super()._gemms(weights) if config.two_crews]


class TwoCrewsInPlace(RaggedInPlace):
    def _gemms(self, weights):
        return [config for config in super()._gemms(weights) if config.two_crews]


class TwoCrewsFast(RaggedFast):
    def _gemms(self, weights):
        return [config for config in super()._gemms(weights) if getattr(config, "two_crews", False)]


def hoppers_ragged_kernels():
    """A route, a tile, and the kinds of a and b. The portable ones run there too."""
    narrow = [(torch.bfloat16, "nvfp4"), (torch.float16, "mxfp8"), ("mxfp8", "mxfp4")]
    for route, tiles, pairs in (
        (RaggedNarrow(), (8, 16, 32, 48, 64), narrow),
        (TwoCrews(), (8, 8), narrow),
        (RaggedInPlace(), (8, 8), [(torch.bfloat16, "mxfp4"), (torch.bfloat16, "mxfp8")]),
        (TwoCrewsInPlace(), (8,), [(torch.bfloat16, "nvfp4")]),
        (RaggedNarrow(portable=True), (8, 16, 32), narrow),
        (RaggedWide(), (288, 288), [(torch.bfloat16, "mxfp8"), ("nvfp4", "nvfp4")]),
        (RaggedFast(), (64, 64, 288, 288), [("mxfp8", "mxfp4"), ("mxfp8", "mxfp8")]),
        (TwoCrewsFast(), (64, 64), [("mxfp4", "mxfp4"), ("mxfp8", "mxfp8")]),
    ):
        yield from ((route, tile, pair) for tile, pair in zip(tiles, itertools.cycle(pairs)))


def python(*arguments, cwd=ROOT, launcher=(), **environment):
    """Run Python in a new process that inherits this one's environment, and return what it printed."""
    command = [*launcher, sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, f"{command} failed:\n{done.stdout[-6000:]}\n{done.stderr[-6000:]}"
    return done.stdout
