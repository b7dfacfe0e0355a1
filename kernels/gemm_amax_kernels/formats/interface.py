"""What the main loops that decode B in registers and the decoding pass ask of a format."""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import ClassVar, Protocol, TypeVar

import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64, Uint32

from gemm_amax_kernels.arch.tma import TensorMap
from gemm_amax_kernels.config.arguments import Matrix, Sizes
from gemm_amax_kernels.config.formats import Number
from gemm_amax_kernels.formats.squares import DecodeArguments, Square
from gemm_amax_kernels.scheduler.work_tile import WorkTile

Offsets = TypeVar("Offsets")  # what a lane works out once, for every `read`
Loaded = TypeVar("Loaded")  # its part of a stage, in registers
Fragment = list[list[Uint32]]  # 16-bit pairs of a thread's upper and lower row, for 64 values of K
Tokens = Callable[[int], Callable[[int], list[Uint32]]]  # a lane's pairs, by half of the k-tile and 8 tokens


class Decoding(Enum):
    """How to go about a branch in it."""

    IN_HALVES = auto()  # one for each half of the k-tile
    TOGETHER = auto()  # one for both, if there are registers to spare
    SMALL_SCALES = auto()  # none, after `has_small_scales`


class ScaleGather(Protocol):
    def copy(self, scales: Int32, k: Int32) -> None:
        """The lane's `cp.async` of the k-tile from `k` on, into a stage's scales."""


class WeightFormat(Protocol[Offsets, Loaded]):
    # The narrow main loop's producers

    def tensor_maps(self, b: Matrix, sizes: Sizes, is_streamed: bool) -> tuple[TensorMap, TensorMap]:
        """Of the elements, and of the scales."""

    def boxes(self, tile: WorkTile, k_tile: Int32, sizes: Sizes) -> list[tuple]:
        """Where a stage's elements are in their map, and its scales unless a warp gathers them."""

    def scale_gather(self, b: Matrix, sizes: Sizes, group: Int32, n: Int32) -> ScaleGather:
        """For the tile from row `n` on. It is asked only if the weights say `gathers_scales`."""
        raise TypeError("TMA copies this format's scales")

    # Its consumers. Each of eight warps has 16 rows of B.

    def thread_rows(self, warp: Int32) -> tuple[Int32, Int32]:
        """The rows of the tile that serve as the thread's upper and lower row."""

    def find_offsets(self, warp: Int32) -> Offsets: ...

    def in_tile(self, offsets: Offsets, tile: WorkTile, sizes: Sizes) -> Offsets:
        """The same for one expert's tile."""
        return offsets

    def read(self, elements: Int32, scales: Int32, k_left: Int32, offsets: Offsets) -> Loaded:
        """From those two addresses of a stage. K ends `k_left` values after its start."""

    def decode(self, loaded: Loaded, operand: Number, how: Decoding) -> Iterator[Fragment]:
        """Each half of the k-tile in turn, so that the second is decoded while the first is multiplied."""

    def add_outliers(self, loaded: Loaded, operand: Number, acc: cute.Tensor, tokens: Tokens) -> None:
        """Whatever `decode` left out. `acc` is free once `tokens` has been asked."""

    # The GEMV loop, which decodes in the same way what it has fetched of an upper and a lower row

    def locate(self, b: Matrix, sizes: Sizes, row: Int32, batch: Int32) -> tuple:
        """Where the lane's part of that row's first k-tile lies."""
        raise NotImplementedError

    def fetch(self, row: tuple, k_tile: Int32, exists: Boolean) -> object:
        """From global memory, or zeros."""
        raise NotImplementedError

    def has_small_scales(self, rows: list) -> Boolean:
        """In the whole warp. It is asked only if the weights say `has_a_branch`."""
        raise NotImplementedError

    # The decoding pass

    decoding_ctas_per_sm: ClassVar[int] = 4  # as many as leave a thread the registers for its square
    is_one_n_major_matrix: ClassVar[bool] = False  # or else the layout and the batch are learnt at run time

    def scales_at(self, address: Int64, group: Int32) -> tuple:
        """What it takes to find an element's scale."""
        raise NotImplementedError

    def decode_square(self, matrix: DecodeArguments, k: Int32, square: Square, output: Number) -> None:
        """From global memory, into `squares.store_rows`."""
        raise NotImplementedError
