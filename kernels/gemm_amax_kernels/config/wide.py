"""What is fixed when the wide kernel is compiled, and the shared-memory plan that follows from it."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from gemm_amax_kernels.config.arguments import Bytes, Strides
from gemm_amax_kernels.config.formats import ATOM_BYTES, BF16, E4M3, Number
from gemm_amax_kernels.config.weights import FOLD_TABLE_BYTES, ScaledWeights

TILE_WEIGHTS = 128  # rows of B, so columns of C
TILE_TOKENS = (128, 160, 208, 256)  # each about a quarter more than the last
STEP_K = 128
PAIR = 2  # the CTAs of a cluster. They have the same tokens, and neighbouring weights.
MATH_WARPS = 8  # 16 weights each
_REGISTERS_FOR_THREE = 504  # a thread of each warpgroup together
_SHARED_BYTES = 227 * 1024
_BARRIER_BYTES, _LINE_BYTES = 256, 128


class Shares(NamedTuple):
    """Who computes what. A patch is a cluster's two tiles, and has `steps` steps along K.

    The first `whole` patches go round all `clusters`. The steps of the others are laid end to end, and
    each `gang` of the first `sharers` takes `span` of them. In a gang each has `share` steps, the first
    `longer` have one more, and the last has all that is left: it can work on while the others write.
    """

    clusters: int
    token_tiles: int
    weight_pairs: int
    steps: int
    whole: int
    sharers: int
    gang: int
    span: int
    share: int
    longer: int
    band: int


class Work(NamedTuple):
    """Run-time arguments. `partials` has `partial_bytes` for each CTA of a sharer."""

    output: int  # an index into `formats.OUTPUTS`
    token_bytes: int  # of a row
    partials: Bytes
    token_strides: Strides
    weight_strides: Strides
    c_strides: Strides


@dataclass(frozen=True)
class WideConfig:
    """Shared memory holds, in order: C's staging, the stages' tokens, weights and scales, a table, barriers.

    A stage has one 128-byte line of each token. `operand` is what the tensor cores multiply.
    """

    weights: ScaledWeights
    tile_tokens: int
    operand: Number = BF16

    module: ClassVar[str] = "gemm_amax_kernels.gemm.wide"
    ctas_per_sm: ClassVar[int] = 1
    cluster: ClassVar[int] = PAIR
    decodes_ahead: ClassVar[bool] = False  # see `exact`
    is_short_of_registers: ClassVar[bool] = False  # see `partials`

    @property
    def name(self) -> str:
        return f"wide_{self.weights.name}_{self.operand.name}_{self.tile_tokens}"

    @property
    def is_fast(self) -> bool:
        return self.operand == E4M3

    @property
    def gain(self) -> int:
        """The sums are this many powers of two too small."""
        return self.weights.gain_as(self.operand)

    @property
    def box_tokens(self) -> int:
        return self.tile_tokens // PAIR

    @property
    def loader_registers(self) -> int:
        """The loader's warpgroup gives what it can spare to the two that hold accumulators."""
        return 24 if self.tile_tokens >= max(TILE_TOKENS) and self.is_fast else 40

    @property
    def math_registers(self) -> int:
        return (_REGISTERS_FOR_THREE - self.loader_registers) // 2

    @property
    def stage_k(self) -> int:
        return _LINE_BYTES * 8 // self.operand.bits

    @property
    def stages_per_step(self) -> int:
        return STEP_K // self.stage_k

    @property
    def weight_line_bytes(self) -> int:
        return self.stage_k * self.weights.element.bits // 8

    @property
    def token_bytes(self) -> int:
        return self.tile_tokens * _LINE_BYTES

    @property
    def weight_bytes(self) -> int:
        return TILE_WEIGHTS * self.weight_line_bytes

    @property
    def stage_bytes(self) -> int:
        """With a whole atom of scales, also where the stage needs only half of it."""
        return self.token_bytes + self.weight_bytes + ATOM_BYTES

    @property
    def staging_bytes(self) -> int:
        """A tile of a 16-bit C."""
        return 2 * TILE_WEIGHTS * self.tile_tokens

    @property
    def room(self) -> int:
        """For the staging and the stages."""
        return _SHARED_BYTES - FOLD_TABLE_BYTES - _BARRIER_BYTES

    @property
    def stages(self) -> int:
        return (self.room - self.staging_bytes) // self.stage_bytes

    @property
    def fold_table_offset(self) -> int:
        return self.staging_bytes + self.stages * self.stage_bytes

    @property
    def barrier_offset(self) -> int:
        return self.fold_table_offset + FOLD_TABLE_BYTES

    @property
    def shared_bytes(self) -> int:
        return self.barrier_offset + _BARRIER_BYTES


def warp_partial_bytes(tile_tokens: int) -> int:
    """A warp's float32 sums, and a line of its own for their flag."""
    return 4 * tile_tokens * TILE_WEIGHTS // MATH_WARPS + _LINE_BYTES


def partial_bytes(tile_tokens: int) -> int:
    return MATH_WARPS * warp_partial_bytes(tile_tokens)
