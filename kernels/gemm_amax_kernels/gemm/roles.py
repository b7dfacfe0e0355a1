"""What the narrow and the wide kernel ask of a scheduler, and how Hopper's kernels deal out their warps."""

from collections.abc import Callable
from typing import Protocol, TypeVar

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32

from gemm_amax_kernels.config.arguments import Sizes
from gemm_amax_kernels.config.gemm import GemmConfig

Config = TypeVar("Config", contravariant=True)
Work = TypeVar("Work", contravariant=True)
Tiles = TypeVar("Tiles")


class TileScheduler(Protocol[Config, Work, Tiles]):
    """A module of `scheduler`."""

    def launch_shape(self, config: Config, sizes: Sizes, work: Work) -> dict[str, object]:
        """The grid, and any cluster."""

    def init(self, config: Config) -> None:
        """One thread makes its barriers."""

    def start(self, config: Config, sizes: Sizes, work: Work) -> Tiles:
        """All threads call it, and can then use every barrier. Returns what the roles find their tiles by."""

    def produce(
        self, config: Config, tiles: Tiles, load_tile: Callable, sources: tuple, sizes: Sizes, work: Work
    ) -> None:
        """For each tile, `load_tile(config, sources, tile, done)`, after `done` k-tiles."""

    def end_producers(self) -> None: ...

    def end(self) -> None:
        """All threads call it last."""


@cute.jit
def run(
    config: Constexpr[GemmConfig],
    consumers: Constexpr[int],
    consume: Constexpr[Callable],
    produce: Constexpr[Callable],
    warp: Int32,
    arguments: tuple,
) -> None:
    """The first `consumers` warps multiply, and the others feed them."""
    if cutlass.const_expr(config.producers_come_first):
        if warp >= consumers:
            produce(config, warp, *arguments)
        else:
            consume(config, warp, *arguments)
    elif warp < consumers:
        consume(config, warp, *arguments)
    else:
        produce(config, warp, *arguments)
