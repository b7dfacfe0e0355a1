"""One product to prove, and the arguments that it gives the launcher."""

from dataclasses import dataclass
from typing import Any

from gemm_amax._core import heuristics
from gemm_amax_kernels.common.arguments import Affine, Bytes, Layout, Schedule, Sizes, Strides
from gemm_amax_kernels.common.formats import ATOM_BLOCKS, ATOM_BYTES, ATOM_ROWS, E4M3, E5M2, Number, ceil_div
from gemm_amax_kernels.sm100.config import CTA_ROWS, GemmConfig

# Made-up addresses, by the launcher's names for them. Nothing reads them: they tell the buffers apart.
_BUFFERS = ("a", "b", "sfa", "sfb", "c", "amax_word", "alpha", "bias")
ADDRESSES = {name: Bytes((1 + index) << 32) for index, name in enumerate(_BUFFERS)}
_TERMS = Affine(active=1, alpha=ADDRESSES["alpha"], alpha_step=1, bias=ADDRESSES["bias"])


def _dense(lines: int, line_bytes: int) -> Strides:
    return Strides(Bytes(line_bytes), Bytes(lines * line_bytes))


@dataclass(frozen=True)
class Case:
    """All tensors are dense. `clusters` is how many fit on the device, so 1 gives a CTA several tiles."""

    config: GemmConfig
    sizes: Sizes
    cluster: tuple[int, int] = (1, 1)
    clusters: int = 1
    fp8_types: tuple[Number, Number] = (E4M3, E4M3)
    with_terms: bool = False  # alpha and a float32 bias, both by column

    @property
    def schedule(self) -> Schedule:
        return heuristics.schedule(self.sizes, (CTA_ROWS, self.config.tile_n), self.cluster, self.clusters)

    @property
    def k_bytes(self) -> int:
        return self.sizes.k * self.config.blocking.bits // 8

    @property
    def c_strides(self) -> Strides:
        return _dense(self.sizes.m, self.sizes.n * self.config.output.bits // 8)

    def scale_bytes(self, rows: int) -> int:
        """Of one matrix of the batch."""
        atoms_along_k = ceil_div(self.sizes.k, self.config.blocking.size * ATOM_BLOCKS)
        return ceil_div(rows, ATOM_ROWS) * atoms_along_k * ATOM_BYTES

    def launch_arguments(self) -> dict[str, Any]:
        return {
            **ADDRESSES,
            "terms": _TERMS if self.with_terms else Affine(),
            "sizes": self.sizes,
            "a_layout": self._layout(self.sizes.m, self.config.a_k_major, self.fp8_types[0]),
            "b_layout": self._layout(self.sizes.n, self.config.b_k_major, self.fp8_types[1]),
            "c_strides": self.c_strides,
            "schedule": self.schedule,
        }

    def _layout(self, rows: int, k_major: bool, number: Number) -> Layout:
        strides = _dense(rows, self.k_bytes) if k_major else _dense(self.k_bytes, rows)
        return Layout(strides, int(k_major), int(number == E5M2))
