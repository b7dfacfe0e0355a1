"""What is cast, to which type, and with how many scales."""

import enum
import warnings
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from api_base import checks

MX_FORMATS = {torch.float8_e4m3fn: "mxfp8", torch.float8_e5m2: "mxfp8_e5m2"}
MX_BLOCK = (1, 32)
_FLOAT8_DTYPES = (*MX_FORMATS, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)

# Each tensor enters two products: its two fields, and the type that it gets by default.
_USES = (
    ("cast_config_input", "cast_config_input_for_grad_weight", "e4m3_dtype"),
    ("cast_config_weight", "cast_config_weight_for_grad_input", "e4m3_dtype"),
    ("cast_config_grad_output", "cast_config_grad_output_for_grad_weight", "e5m2_dtype"),
)


class ScalingType(enum.Enum):
    """Whether a tensor is cast, with scales from its present values, or left as it is."""

    DYNAMIC = "dynamic"
    DISABLED = "disabled"


class ScalingGranularity(enum.Enum):
    """One scale for the tensor, for each vector that a product contracts, or for each block.

    BLOCKWISE is MXFP8, with blocks of 32. The two larger blocks have float32 scales.
    """

    TENSORWISE = "tensorwise"
    AXISWISE = "axiswise"
    BLOCKWISE = "blockwise"
    BLOCKWISE_1X128 = "blockwise_1x128"
    BLOCKWISE_128X128 = "blockwise_128x128"


_BLOCKS = {
    ScalingGranularity.BLOCKWISE: MX_BLOCK,
    ScalingGranularity.BLOCKWISE_1X128: (1, 128),
    ScalingGranularity.BLOCKWISE_128X128: (128, 128),
}
_GRANULARITIES = {"mxfp8": ScalingGranularity.BLOCKWISE, "blockwise": ScalingGranularity.BLOCKWISE_1X128}


class Float8LinearRecipeName(enum.Enum):
    """The recipes that `Float8LinearConfig.from_recipe_name` knows."""

    TENSORWISE = "tensorwise"
    ROWWISE = "rowwise"
    ROWWISE_WITH_GW_HP = "rowwise_with_gw_hp"
    MXFP8 = "mxfp8"
    BLOCKWISE = "blockwise"


def check_type(name: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise ValueError(f"{name}: expected a {kind.__name__}, got {type(value).__name__}")


def _is_mi300() -> bool:
    if not (torch.version.hip and torch.cuda.is_available()):
        return False
    return torch.cuda.get_device_properties(0).gcnArchName.startswith("gfx94")


@dataclass
class Float8TypeConfig:
    """The pair of 8-bit types that this machine multiplies: OCP's, or on an MI300 the fnuz pair."""

    e4m3_dtype: torch.dtype = field(default=torch.float8_e4m3fn, init=False)
    e5m2_dtype: torch.dtype = field(default=torch.float8_e5m2, init=False)

    def __post_init__(self) -> None:
        if _is_mi300():
            self.e4m3_dtype, self.e5m2_dtype = torch.float8_e4m3fnuz, torch.float8_e5m2fnuz


@dataclass(frozen=True)
class CastConfig:
    """How one operand of one product is cast. With no `target_dtype`, gradients get e5m2 and others e4m3."""

    scaling_type: ScalingType = ScalingType.DYNAMIC
    scaling_granularity: ScalingGranularity = ScalingGranularity.TENSORWISE
    target_dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        granularity = self.scaling_granularity
        check_type("scaling_type", self.scaling_type, ScalingType)
        check_type("scaling_granularity", granularity, ScalingGranularity)
        if self.scaling_type is ScalingType.DISABLED and granularity is not ScalingGranularity.TENSORWISE:
            raise ValueError(f"scaling_type: expected DYNAMIC with {granularity.name} scales, got DISABLED")
        if _BLOCKS.get(granularity, MX_BLOCK) != MX_BLOCK:
            checks.one_of("target_dtype", self.target_dtype, (torch.float8_e4m3fn,), "for blocks of 128 ")
        elif self.target_dtype is not None:
            checks.one_of(
                "target_dtype", self.target_dtype, MX_FORMATS if granularity in _BLOCKS else _FLOAT8_DTYPES
            )


@dataclass(frozen=True)
class Float8GemmConfig:
    """`use_fast_accum` trades some accuracy for speed. With BLOCKWISE scales it is `precision="fast"`."""

    use_fast_accum: bool = False


@dataclass(frozen=True)
class Float8LinearConfig:
    """The casts for a linear layer's three products. The default is the tensorwise recipe.

    A `..._for_...` field casts a tensor for its second product, and defaults to the cast for its first.
    `enable_fsdp_float8_all_gather` has FSDP2 gather the weight in 8 bits. `pad_inner_dim` pads sizes to the
    multiples of 16 that a GPU needs. `emulate` multiplies the cast values in float32, on any device.
    `round_scales_to_power_of_2` rounds down, so that scaling is exact.
    """

    cast_config_input: CastConfig = field(default_factory=CastConfig)
    cast_config_input_for_grad_weight: CastConfig | None = None
    cast_config_weight: CastConfig = field(default_factory=CastConfig)
    cast_config_weight_for_grad_input: CastConfig | None = None
    cast_config_grad_output: CastConfig = field(default_factory=CastConfig)
    cast_config_grad_output_for_grad_weight: CastConfig | None = None
    gemm_config_output: Float8GemmConfig = field(default_factory=lambda: Float8GemmConfig(True))
    gemm_config_grad_input: Float8GemmConfig = field(default_factory=Float8GemmConfig)
    gemm_config_grad_weight: Float8GemmConfig = field(default_factory=Float8GemmConfig)
    enable_fsdp_float8_all_gather: bool = False
    pad_inner_dim: bool = False
    emulate: bool = False
    force_recompute_fp8_weight_in_bwd: bool = False
    round_scales_to_power_of_2: bool = False

    def __post_init__(self) -> None:
        types = Float8TypeConfig()
        for first, second, default in _USES:
            self._complete(first, second, getattr(types, default))
        for name in ("gemm_config_output", "gemm_config_grad_input", "gemm_config_grad_weight"):
            check_type(name, getattr(self, name), Float8GemmConfig)
        output, grad_input, grad_weight = products(self)
        for product in (output, grad_input, grad_weight):
            _check_operands_agree(product)
        if self.enable_fsdp_float8_all_gather:
            for kind in (output.b.kind, grad_input.b.kind):
                expected = "a weight with tensorwise scaling"
                checks.require(kind == "tensorwise", "enable_fsdp_float8_all_gather", expected, kind)
        if self.force_recompute_fp8_weight_in_bwd:
            warnings.warn("force_recompute_fp8_weight_in_bwd has no effect", FutureWarning, stacklevel=3)

    def _complete(self, first: str, second: str, default: torch.dtype) -> None:
        """Fill in the defaults of one tensor's two casts, leaving the caller's objects as they are."""
        if getattr(self, second) is None:
            object.__setattr__(self, second, getattr(self, first))
        for name in (first, second):
            cast = getattr(self, name)
            check_type(name, cast, CastConfig)
            object.__setattr__(self, name, replace(cast, target_dtype=cast.target_dtype or default))
        wanted, got = (getattr(self, name).target_dtype for name in (first, second))
        checks.require(got == wanted, second, f"the target_dtype of {first}, {wanted}", got)

    @staticmethod
    def from_recipe_name(recipe_name: Float8LinearRecipeName | str) -> "Float8LinearConfig":
        """The config for "tensorwise", "rowwise", "rowwise_with_gw_hp", "mxfp8" or "blockwise"."""
        name = recipe_name.value if isinstance(recipe_name, Float8LinearRecipeName) else recipe_name
        checks.one_of("recipe_name", name, [recipe.value for recipe in Float8LinearRecipeName])
        if name == "tensorwise":
            return Float8LinearConfig()
        granularity = _GRANULARITIES.get(name, ScalingGranularity.AXISWISE)
        e4m3 = Float8TypeConfig().e4m3_dtype
        cast = CastConfig(ScalingType.DYNAMIC, granularity, e4m3)
        fields: dict[str, Any] = {first: cast for first, _, _ in _USES}
        if name == "blockwise":
            fields["cast_config_weight"] = replace(
                cast, scaling_granularity=ScalingGranularity.BLOCKWISE_128X128
            )
        if granularity in _BLOCKS:
            fields["gemm_config_grad_input"] = fields["gemm_config_grad_weight"] = Float8GemmConfig(True)
        if name == "rowwise_with_gw_hp":
            uncast = CastConfig(ScalingType.DISABLED, target_dtype=e4m3)
            fields["cast_config_weight_for_grad_input"] = CastConfig()
            fields["cast_config_input_for_grad_weight"] = uncast
            fields["cast_config_grad_output_for_grad_weight"] = uncast
        return Float8LinearConfig(**fields, round_scales_to_power_of_2=name != "blockwise")


class Cast(NamedTuple):
    """A completed CastConfig."""

    kind: str  # "disabled", "tensorwise", "axiswise" or "blockwise"
    dtype: torch.dtype
    power_of_2: bool
    block: tuple[int, int] = MX_BLOCK

    @property
    def format(self) -> str:
        """Of a blockwise one."""
        return MX_FORMATS[self.dtype] if self.block == MX_BLOCK else "fp8_block"


class Product(NamedTuple):
    """All that a config says about one product."""

    name: str
    a: Cast
    b: Cast
    fast: bool
    pad: bool
    emulate: bool


def products(config: Float8LinearConfig) -> tuple[Product, Product, Product]:
    """X·Wᵀ, dY·W and dYᵀ·X."""

    def cast(suffix: str) -> Cast:
        given = getattr(config, "cast_config_" + suffix)
        kind = "disabled" if given.scaling_type is ScalingType.DISABLED else given.scaling_granularity.value
        if given.scaling_granularity in _BLOCKS:
            return Cast(
                "blockwise",
                given.target_dtype,
                config.round_scales_to_power_of_2,
                _BLOCKS[given.scaling_granularity],
            )
        return Cast(kind, given.target_dtype, config.round_scales_to_power_of_2)

    def product(name: str, a: str, b: str) -> Product:
        fast = getattr(config, "gemm_config_" + name).use_fast_accum
        return Product(name, cast(a), cast(b), fast, config.pad_inner_dim, config.emulate)

    return (
        product("output", "input", "weight"),
        product("grad_input", "grad_output", "weight_for_grad_input"),
        product("grad_weight", "grad_output_for_grad_weight", "input_for_grad_weight"),
    )


def _check_operands_agree(product: Product) -> None:
    a, b = product.a.kind, product.b.kind
    for kind in ("disabled", "blockwise"):
        expected = f"{kind} scaling for both operands or for neither"
        checks.require(
            (a == kind) == (b == kind), f"the product for {product.name}", expected, f"{a} and {b}"
        )
    a_block, b_block = product.a.block[1], product.b.block[1]
    checks.require(
        a_block == b_block,
        f"the product for {product.name}",
        "blocks of one length",
        f"{a_block} and {b_block}",
    )
    is_refused = product.a.block != MX_BLOCK and product.a.power_of_2
    checks.require(not is_refused, "round_scales_to_power_of_2", "False for blocks of 128", True)
