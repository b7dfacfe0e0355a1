"""What the user asks of a load."""

from collections.abc import Sequence
from typing import Any

from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from api_base import checks
from gemm_amax._api.quantize import ROUNDINGS
from gemm_amax.nn._patterns import Formats, check_formats, check_syntax

METHOD = "gemm_amax"


@register_quantization_config(METHOD)
class BlockScaledConfig(QuantizationConfigMixin):
    """For `from_pretrained(quantization_config=…)`: quantize a dense checkpoint as it loads, layer by layer.

    The arguments are those of `quantize_model`. `modules_to_not_convert` holds names, their endings, or
    regular expressions for their beginnings, as the model or its files spell them. Each must match something.
    """

    def __init__(
        self,
        format: Formats,
        *,
        activations: str | None = None,
        precision: str = "exact",
        rounding: str = "rceil",
        modules_to_not_convert: Sequence[str] | None = None,
        quantize_head: bool = False,
    ) -> None:
        check_formats(format, activations, precision)
        checks.one_of("rounding", rounding, ROUNDINGS)
        checks.one_of("quantize_head", quantize_head, (False, True))
        self.quant_method, self.quantize_head = METHOD, quantize_head
        self.format = format if isinstance(format, str) else dict(format)
        self.activations, self.precision, self.rounding = activations, precision, rounding
        self.modules_to_not_convert = _patterns(modules_to_not_convert)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *arguments: Any, **keywords: Any) -> Any:
        fields = {name: value for name, value in config_dict.items() if name != "quant_method"}
        return super().from_dict(fields, *arguments, **keywords)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)


# Pickles name the class by its public path.
BlockScaledConfig.__module__ = "gemm_amax.hf"


class AsStored(QuantizationConfigMixin):
    """Keep the checkpoint's quantized weights, and quantize others only if there is a `dense` config.

    `overrides` has the `activations` and the `precision` that the user has given. `is_quantized` is whether
    the checkpoint's config says so.
    """

    def __init__(
        self, overrides: dict[str, Any], dense: BlockScaledConfig | None, is_quantized: bool = False
    ) -> None:
        self.quant_method, self.overrides, self.dense, self.is_quantized = (
            METHOD,
            overrides,
            dense,
            is_quantized,
        )

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD} | (self.dense.to_dict() if self.dense else {}) | self.overrides


def _patterns(given: Any) -> list[str] | None:
    if given is None:
        return None
    are_names = isinstance(given, list | tuple | set) and all(isinstance(each, str) for each in given)
    checks.require(are_names, "modules_to_not_convert", "None or a list of names", repr(given))
    check_syntax("modules_to_not_convert", given)
    return list(given)
