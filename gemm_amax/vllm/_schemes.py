"""The tensors in which each convention keeps one weight."""

from typing import NamedTuple

from gemm_amax._checkpoint.conventions import INVERSE_GLOBAL


class UnservedError(Exception):
    """Why a layer goes to vLLM's own method."""


class Scheme(NamedTuple):
    format: str
    elements: str = "weight"
    blocks: str | None = "weight_scale"  # None if every block's scale is 1
    in_squares: bool = False  # a block scale is for 128 rows
    whole: str | None = None  # the global scale
    by_row: bool = False  # which otherwise is one number for each projection
    divides: bool = False
    unread: tuple[str, ...] = ("input_scale",)  # the calibration of activations


MXFP4, MXFP8 = Scheme("mxfp4"), Scheme("mxfp8")
NVFP4 = Scheme("nvfp4", whole="weight_scale_2")
FP8_BY_TENSOR = Scheme("mxfp8", blocks=None, whole="weight_scale")
FP8_BY_ROW = FP8_BY_TENSOR._replace(by_row=True)
FP8_BY_BLOCK = Scheme("fp8_block", in_squares=True)
PACKED_MXFP4 = Scheme("mxfp4", "weight_packed")
PACKED_NVFP4 = Scheme(
    "nvfp4", "weight_packed", whole=INVERSE_GLOBAL, divides=True, unread=("input_global_scale",)
)
