"""A product that has passed its checks, in the terms that every back end works in."""

from dataclasses import dataclass, replace

from gemm_amax_kernels.common.arguments import Layout, Sizes, Strides
from gemm_amax_kernels.common.formats import E2M1, E4M3, E5M2, Blocking, Number


@dataclass(frozen=True)
class Problem:
    sizes: Sizes
    blocking: Blocking
    a: Layout
    b: Layout
    output: Number
    c_strides: Strides
    c_is_m_major: bool = False
    plain_a: Number | None = None  # the type of an A that has no scales
    fast: bool = False

    def element(self, operand: Layout) -> Number:
        return E2M1 if self.blocking.bits == 4 else E5M2 if operand.is_e5m2 else E4M3

    def transposed(self) -> "Problem":
        """Cᵀ = B·Aᵀ. It has the same bytes as C and the other major, so kernels need only write N-major."""
        m, n, k, l = self.sizes
        return replace(self, sizes=Sizes(n, m, k, l), a=self.b, b=self.a, c_is_m_major=not self.c_is_m_major)


@dataclass(frozen=True)
class Tiling:
    """A tile and a cluster shape. As a request, None leaves one to the heuristic."""

    tile: tuple[int, int] | None = None
    cluster: tuple[int, int] | None = None
