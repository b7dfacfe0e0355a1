"""One weight of a layer of vLLM's, from the parameters that are loaded to those that the kernels read.

The elements and the block scales keep their parameter and its memory. For new weights, vLLM views that memory
as the checkpoint has it, or loads into a copy, and then `read` and `keep` run again. So no address changes.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.utils import replace_parameter, set_weight_attrs

from api_base import checks
from gemm_amax._checkpoint.checkpoint import Checkpoint, Part
from gemm_amax._checkpoint.readers import E8M0_ONE, inverted
from gemm_amax._checkpoint.scales import check_block_scales, check_scales
from gemm_amax._checkpoint.stored import line_lengths
from gemm_amax._checkpoint.swizzling import check_not_swizzled
from gemm_amax._core import formats
from gemm_amax._tensor.tensor import BlockScaledTensor
from gemm_amax.vllm._schemes import NVFP4, Scheme
from gemm_amax_kernels.config.formats import ATOM_ROWS, E2M1, E8M0, FORMATS, FP8_BLOCK, Number

_NAN_CODE = 0xFF  # in E8M0 and in e4m3, and four of it in float32
_BYTES = {torch.uint8, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2}
_DUMMY_SCALE = 2.0**-6  # under `--load-format dummy`, which would draw negative scales


def stored_dtype(number: Number) -> torch.dtype:
    """In most checkpoints."""
    return torch.uint8 if number in (E2M1, E8M0) else formats.dtype_of(number)


class Parts(NamedTuple):
    """As the checkpoint has them, but in bytes, and with a global scale that multiplies."""

    elements: Tensor
    blocks: Tensor
    whole: Tensor | None


class Weight:
    """The names of its parameters. `stem` is "" in a linear layer, and "w13_" or "w2_" in experts."""

    def __init__(self, format: str, k: int, stem: str, elements: str = "weight", blocks: str | None = None):
        self.format, self.k, self.stem = format, k, stem
        self._names = [stem + name for name in (elements, blocks or "weight_blocks", "weight_factor")]
        self._first: list[Tensor] = []

    def on(self, layer: torch.nn.Module) -> BlockScaledTensor:
        """Looked up for each call, since vLLM's offloading and torch.compile stand in for parameters."""
        elements, blocks, whole = self._names
        parts = getattr(layer, elements), getattr(layer, blocks), getattr(layer, whole)
        return BlockScaledTensor(*parts, self.format, self.k)

    def keep(self, layer: torch.nn.Module, weight: BlockScaledTensor) -> None:
        parts = weight._elements, weight._blocked_scales, weight.global_scale
        for name, part in zip(self._names, parts, strict=True):
            replace_parameter(layer, name, part)
        # The first parameters stay for good. vLLM writes to them through `data`, which torch does not count.
        self._first = self._first or [
            each for name in self._names if (each := getattr(layer, name)) is not None
        ]
        torch.autograd.graph.increment_version(self._first)


class StoredWeight(Weight):
    """One that is quantized in the checkpoint. `origin` names it in errors."""

    def __init__(self, scheme: Scheme, k: int, stem: str, origin: str) -> None:
        super().__init__(scheme.format, k, stem, scheme.elements, scheme.blocks)
        self.scheme, self._origin, self._has_whole_rows = scheme, origin, True

    def split_from(self, whole_k: int, advice: str = "") -> None:
        """This rank has `k` of `whole_k` columns."""
        block, self._has_whole_rows = FORMATS[self.format].blocking.size, self.k == whole_k
        if not self._has_whole_rows and self.scheme.blocks and self.k % block:
            raise ValueError(
                f"{self._origin}: a rank's {self.k} of its {whole_k} inputs end inside one of "
                f"{self.format}'s blocks of {block}. Choose another --tensor-parallel-size{advice}."
            )

    def create(
        self,
        layer: Any,
        rows: tuple[int, ...],
        most_rows: int,
        loader: Any,
        is_padded: bool = False,
        **attributes: Any,
    ) -> None:
        """All but the global scale. Scales start as NaN, so that `read` notices any that was not loaded.

        `most_rows` are those of a matrix in the checkpoint, or more if its rows are joined to others'.
        They are plain parameters: a subclass, such as vLLM's, would take the slow way through every call.
        """
        format, (items, blocks) = FORMATS[self.format], line_lengths(self.format, self.k)
        elements = torch.zeros(*rows, items, dtype=stored_dtype(format.element))
        self._add(layer, self.scheme.elements, elements, self._checking(loader), **attributes)
        if self.scheme.blocks:
            codes = torch.full((*rows, blocks), 0 if is_padded else _NAN_CODE, dtype=torch.uint8)
            codes = codes.view(stored_dtype(format.blocking.scale))
            if codes.is_floating_point():
                attributes |= {"dummy_weight_value": _DUMMY_SCALE}
            by_row = _converting(loader, functools.partial(_for_each_row, most_rows))
            scales_loader = by_row if self.scheme.in_squares else self._checking(loader)
            self._add(layer, self.scheme.blocks, codes, scales_loader, **attributes)
        for name in self.scheme.unread:
            self._add(layer, name, torch.empty(0), _skip)

    def create_global_scale(
        self,
        layer: Any,
        shape: tuple[int, ...],
        loader: Any,
        kind: Any = None,
        is_padded: bool = False,
        **attributes: Any,
    ) -> None:
        """`kind` is a class of vLLM's parameters."""
        values = torch.full(shape, 1 if is_padded else torch.nan, dtype=torch.float32)
        name = self.scheme.whole
        assert name
        if kind:
            layer.register_parameter(self.stem + name, kind(data=values, weight_loader=loader))
        else:
            loader = _converting(loader, _as_column) if self.scheme.by_row else loader
            self._add(layer, name, values, loader, **attributes)
        dummy = _DUMMY_SCALE ** (-1 if self.scheme.divides else 1)
        getattr(layer, self.stem + name).dummy_weight_value = dummy

    def _add(self, layer: Any, name: str, values: Tensor, loader: Any, **attributes: Any) -> None:
        layer.register_parameter(self.stem + name, parameter := torch.nn.Parameter(values, False))
        set_weight_attrs(parameter, attributes | {"weight_loader": loader})

    def _checking(self, loader: Any) -> Any:
        """vLLM would cast values of another dtype, as those of a layer that the config wrongly lists."""
        origin = self._origin

        def check(param: Tensor, loaded: Tensor) -> Tensor:
            fits = loaded.dtype == param.dtype or {param.dtype, loaded.dtype} <= _BYTES
            checks.require(fits, origin, f"tensors of {param.dtype}, as its config says", loaded.dtype)
            return loaded.view(param.dtype)

        return _converting(loader, check)

    def read(self, layer: torch.nn.Module) -> Parts:
        scheme = self.scheme

        def loaded(name: str) -> tuple[str, Tensor]:
            origin = f"{self._origin}.{self.stem}{name} (NaN where the checkpoint lacks it)"
            return origin, getattr(layer, self.stem + name).data

        elements, whole = loaded(scheme.elements)[1].view(torch.uint8), None
        if scheme.blocks:
            check_block_scales(*loaded(scheme.blocks), self.format)
            blocks = loaded(scheme.blocks)[1].view(torch.uint8)
        else:
            blocks = elements.new_full((*elements.shape[:-1], line_lengths(self.format, self.k)[1]), E8M0_ONE)
        if scheme.whole:
            stored = loaded(scheme.whole)
            whole = inverted(*stored, None) if scheme.divides else check_scales(*stored).clone()
        if scheme == NVFP4 and self._has_whole_rows:
            self._check_not_swizzled(elements, blocks)
        return Parts(elements, blocks, whole)

    def _check_not_swizzled(self, elements: Tensor, blocks: Tensor) -> None:
        """ModelOpt can write them so, with the plain shape. The first atoms are enough to tell."""
        names = [f"{self._origin}.{name}" for name in self._names[:2]]
        first = (part.flatten(0, -2)[:ATOM_ROWS] for part in (elements, blocks))
        sample = Checkpoint(dict(zip(names, first, strict=True)))
        check_not_swizzled([(Part(sample, names[0]), Part(sample, names[1]))])

    def assemble(self, parts: Parts) -> BlockScaledTensor:
        return BlockScaledTensor.from_plain(parts.elements, parts.blocks, self.format, parts.whole)


def _skip(param: Tensor, loaded_weight: Tensor, *arguments: Any, **keywords: Any) -> bool:
    return True


def _as_column(param: Tensor, loaded: Tensor) -> Tensor:
    return loaded[:, None] if loaded.dim() == 1 else loaded


def _for_each_row(most_rows: int, param: Tensor, squares: Tensor) -> Tensor:
    """So ranks may part anywhere along the rows."""
    # ModelOpt keeps a dimension of 1 for each side of a square, and none at all for a single square.
    squares = squares[:, 0, :, 0] if squares.dim() == 4 else torch.atleast_2d(squares)
    squares = squares.view(torch.float8_e8m0fnu) if squares.dtype == torch.uint8 else squares
    return squares.float().repeat_interleave(FP8_BLOCK.size, -2)[..., :most_rows, :]


def _converting(loader: MethodType, convert: Callable[[Tensor, Tensor], Tensor]) -> MethodType:
    """A method of the same layer, because vLLM can release a layer from no other kind of loader."""
    function = loader.__func__

    @functools.wraps(function)
    def load(layer: Any, param: Tensor, loaded_weight: Tensor, *arguments: Any, **keywords: Any) -> Any:
        return function(layer, param, convert(param, loaded_weight), *arguments, **keywords)

    return MethodType(load, loader.__self__)


def is_new(layer: Any) -> bool:
    """vLLM finishes a layer that quantizes as it loads twice, and removes this mark for new weights."""
    was_seen = getattr(layer, "_already_called_process_weights_after_loading", False)
    layer._already_called_process_weights_after_loading = True
    return not was_seen
