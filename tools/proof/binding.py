"""Which bytes of the kernel's buffers are the arguments and the result of `product`.

In sentryward's reference_binding.json, "left" is the reference and "right" is the kernel.
"""

import math
from typing import Any, NamedTuple

from gemm_amax_kernels.config.formats import E4M3, E5M2, E8M0, OUTPUTS, Number
from tools.proof.case import Case

_FP8_DTYPES = {E4M3: "float8_e4m3fn", E5M2: "float8_e5m2"}


class _Input(NamedTuple):
    """A dense tensor of bytes, in the order of memory."""

    name: str
    dtype: str
    shape: list[int]


def _allocation(name: str) -> str:
    """sentryward's name for a buffer: its space and its name, each after its length."""
    return f"6:global{len(name)}:{name}"


def _dense_strides(shape: list[int], element_bytes: int) -> list[int]:
    return [math.prod(shape[axis + 1 :]) * element_bytes for axis in range(len(shape))]


def _inputs(case: Case) -> list[_Input]:
    config, sizes = case.config, case.sizes

    def elements(name: str, rows: int, k_major: bool, number: Number) -> _Input:
        dtype = _FP8_DTYPES[number] if config.blocking.bits == 8 else "uint8"
        return _Input(name, dtype, [sizes.l, *((rows, case.k_bytes) if k_major else (case.k_bytes, rows))])

    return [
        elements("a", sizes.m, config.a_k_major, case.fp8_types[0]),
        elements("b", sizes.n, config.b_k_major, case.fp8_types[1]),
        _Input("sfa", "uint8", [sizes.l, case.scale_bytes(sizes.m)]),
        _Input("sfb", "uint8", [sizes.l, case.scale_bytes(sizes.n)]),
    ]


def _layout(tensor: _Input) -> dict[str, Any]:
    strides = _dense_strides(tensor.shape, 1)
    return {
        "element_bytes": 1,
        "shape": tensor.shape,
        "source_offset": 0,
        "source_strides_bytes": strides,
        "target_offset": 0,
        "target_strides_bytes": strides,
    }


def _output(case: Case) -> dict[str, Any]:
    shape, element_bytes = [case.sizes.l, case.sizes.m, case.sizes.n], case.output.bits // 8
    place = {
        "allocation": _allocation("c"),
        "offset": 0,
        "strides_bytes": _dense_strides(shape, element_bytes),
    }
    on_both_sides = {f"{side}_{key}": value for side in ("left", "right") for key, value in place.items()}
    return {"kind": "dense_tensor", "element_bytes": element_bytes, "shape": shape, **on_both_sides}


def _premises(case: Case, inputs: list[_Input]) -> list[dict[str, Any]]:
    """Real arithmetic has no NaN or infinity."""
    blocking = case.config.blocking
    numbers = {"sfa": blocking.scale, "sfb": blocking.scale}
    if blocking.bits == 8:
        numbers |= dict(zip("ab", case.fp8_types, strict=True))
    premise = {"region": "whole_object", "finite": True, "source": "the inputs are finite"}
    return [
        {"object": name, "element_type": number.name.removeprefix("u"), **premise}
        for name, number in numbers.items()
    ]


def binding(case: Case) -> dict[str, Any]:
    config, inputs = case.config, _inputs(case)
    same_inputs = {
        "allocations": {_allocation(tensor.name): tensor.name for tensor in inputs},
        "parameters": {},
        "layouts": {_allocation(tensor.name): _layout(tensor) for tensor in inputs},
    }
    options = {
        "a_k_major": config.a_k_major,
        "b_k_major": config.b_k_major,
        "block_size": config.blocking.size,
        "e8m0": config.blocking.scale == E8M0,
        "output": OUTPUTS.index(case.output),
    }
    tensors = [
        {"name": each.name, "allocation": _allocation(each.name), "dtype": each.dtype} for each in inputs
    ]
    scalars = [{"name": name, "value": value} for name, value in options.items()]
    return {
        "schema": "spverify.equivalence-mapping.v1",
        "left_inputs": same_inputs,
        "right_inputs": same_inputs,
        "outputs": _output(case),
        "output_value_semantics": "ideal_real",
        "checker_context": {"input_contract": _premises(case, inputs)},
        "reference": {"arguments": tensors + scalars},
    }
