"""One product to prove, and the arguments that it gives the launcher."""

import itertools
from dataclasses import dataclass

from gemm_amax._routes import grouped, static
from gemm_amax_kernels.config.arguments import (
    FUNCTIONS,
    Activation,
    Affine,
    Bytes,
    Finish,
    Layout,
    Matrix,
    ScaleRule,
    Schedule,
    Sizes,
    Strides,
    Target,
)
from gemm_amax_kernels.config.formats import (
    ATOM_BLOCKS,
    ATOM_BYTES,
    ATOM_ROWS,
    E4M3,
    E5M2,
    F32,
    OUTPUTS,
    Number,
    Rounding,
    ceil_div,
)
from gemm_amax_kernels.config.schedulers import Pitches, SplitKWork, StaticGroupedWork, Work
from gemm_amax_kernels.config.tcgen05 import CTA_ROWS, Tcgen05Config

# Made-up addresses, by the launcher's names for them. Nothing reads them: they tell the buffers apart.
_BUFFERS = ("a", "b", "sfa", "sfb", "c", "amax_word", "alpha", "bias", "table", "sfc")
ADDRESSES = {name: Bytes((1 + index) << 32) for index, name in enumerate(_BUFFERS)}
_TERMS = Affine(active=1, alpha=ADDRESSES["alpha"], alpha_step=1, bias=ADDRESSES["bias"])


def _dense(lines: int, line_bytes: int) -> Strides:
    return Strides(Bytes(line_bytes), Bytes(lines * line_bytes))


@dataclass(frozen=True)
class Case:
    """All tensors are dense. `clusters` is how many fit on the device, so 1 gives a CTA several tiles."""

    config: Tcgen05Config
    sizes: Sizes
    cluster: tuple[int, int] = (1, 1)
    clusters: int = 1
    fp8_types: tuple[Number, Number] = (E4M3, E4M3)
    with_terms: bool = False  # alpha and a float32 bias, both by column

    @property
    def schedule(self) -> Schedule:
        return static.schedule(self.sizes, (CTA_ROWS, self.config.tile_n), self.cluster, self.clusters)

    @property
    def output(self) -> Number:
        return self.config.output or F32

    @property
    def table(self) -> list[list[int]]:
        """Of the groups' tiles. It steers the kernel, so the proof needs its contents."""
        return []

    @property
    def k_bytes(self) -> int:
        return self.sizes.k * self.config.blocking.bits // 8

    @property
    def c_strides(self) -> Strides:
        return _dense(self.sizes.m, self.sizes.n * self.output.bits // 8)

    def scale_bytes(self, rows: int) -> int:
        """Of one matrix of the batch."""
        atoms_along_k = ceil_div(self.sizes.k, self.config.blocking.size * ATOM_BLOCKS)
        return ceil_div(rows, ATOM_ROWS) * atoms_along_k * ATOM_BYTES

    @property
    def finish(self) -> Finish:
        target = Target(ADDRESSES["c"], self.c_strides, OUTPUTS.index(self.output), ADDRESSES["amax_word"])
        return Finish(_TERMS if self.with_terms else Affine(), Activation(), target)

    @property
    def work(self) -> Work:
        return self.schedule

    def launch_arguments(self) -> tuple[Matrix, Matrix, Finish, Sizes, Work]:
        a = self._layout(self.sizes.m, self.config.a_k_major, self.fp8_types[0])
        b = self._layout(self.sizes.n, self.config.b_k_major, self.fp8_types[1])
        matrices = Matrix(ADDRESSES["a"], ADDRESSES["sfa"], a), Matrix(ADDRESSES["b"], ADDRESSES["sfb"], b)
        return *matrices, self.finish, self.sizes, self.work

    def _layout(self, rows: int, k_major: bool, number: Number) -> Layout:
        strides = _dense(rows, self.k_bytes) if k_major else _dense(self.k_bytes, rows)
        return Layout(strides, int(k_major), int(number == E5M2))


@dataclass(frozen=True)
class SplitCase(Case):
    splits: int = 1

    @property
    def work(self) -> Work:
        return SplitKWork(self.splits)


@dataclass(frozen=True)
class GroupedCase(Case):
    """With a bias. With `finishes`, there is a gate too, and C is MXFP8."""

    ends: tuple[int, ...] = ()
    finishes: bool = False

    @property
    def output(self) -> Number:
        return E4M3 if self.finishes else F32

    @property
    def table(self) -> list[list[int]]:
        bounds = enumerate(itertools.pairwise((0, *self.ends, self.sizes.m)))
        entries = [
            [expert, first, end, 0]
            for expert, (start, end) in bounds
            for first in range(start, end, self.config.tile_m)
        ]
        return [[len(entries), 0, 0, 0], *entries]

    @property
    def finish(self) -> Finish:
        target = super().finish.target._replace(
            strides=_dense(self.sizes.m, self.c_strides.line >> self.finishes),
            scales=ADDRESSES["sfc"] if self.finishes else Bytes(0),
            rule=ScaleRule.of(Rounding.UP, E4M3),
        )
        gate = (FUNCTIONS.index("relu"), 1) if self.finishes else ()
        return Finish(Affine(active=1, bias=ADDRESSES["bias"]), Activation(*gate)._replace(limit=7.0), target)

    @property
    def work(self) -> Work:
        entries, across = len(self.table) - 1, grouped.tiles_across(self.sizes.n, self.config.tile_n)
        schedule = Schedule(self.config.ctas_per_mma, 1, self.clusters, entries, across, entries * across)
        pitches = Pitches(bias=Bytes(4 * self.sizes.n))
        return StaticGroupedWork(ADDRESSES["table"], entries * self.config.tile_m, pitches, schedule)
