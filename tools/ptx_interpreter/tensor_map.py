"""Tiled tensor maps: their rules, from the documentation of cuTensorMapEncodeTiled, and their 128 bytes.

The bytes are not documented. Their layout here is the one that CuTe DSL's host code writes, and a test
compares it with the driver's. In 32-bit words:

    0-1  address      2  rank - 1, type, swizzle      3-7  strides / 16      8-12  sizes - 1
    13   traversal strides - 1; box - 1 from its top byte on
"""

import functools
from dataclasses import dataclass

from tools.ptx_interpreter.faults import Kind, require, require_aligned

MAP_BYTES = 128
MAP_ALIGNMENT = 64

# For each CUtensorMapDataType whose values are copied unchanged: its code in a map, and its bits.
TYPES = {
    0: (0, 8),  # uint8
    1: (1, 16),  # uint16
    2: (2, 32),  # uint32
    3: (3, 32),  # int32
    4: (4, 64),  # uint64
    5: (5, 64),  # int64
    6: (6, 16),  # float16
    7: (7, 32),  # float32
    8: (9, 64),  # float64
    9: (10, 16),  # bfloat16
    13: (11, 4),  # packed 4-bit values
    14: (12, 4),  # the same, padded in shared memory
}
PADDED = 14
_TYPE_OF_CODE = {code: data_type for data_type, (code, _) in TYPES.items()}

# Positions in the map, read as one little-endian integer.
_RANK, _TYPE, _SWIZZLE = 68, 71, 77
_STRIDES, _STRIDE_TOPS, _SIZES, _TRAVERSAL, _BOX = 96, 224, 256, 416, 440
# Of word 2: bit 1, which the DSL always sets; the fields above; L2 promotion; and a flag for large tensors.
_UNDERSTOOD = 1 << 1 | 0x7 << 4 | 0xF << 7 | 0x3 << 13 | 0x3 << 17 | 1 << 21


@dataclass(frozen=True)
class TensorMap:
    address: int
    data_type: int  # a CUtensorMapDataType
    sizes: tuple[int, ...]  # in elements, innermost first
    strides: tuple[int, ...]  # in bytes, of all but the innermost
    box: tuple[int, ...]
    swizzle: int  # a CUtensorMapSwizzle

    def __post_init__(self) -> None:
        require(self.data_type in TYPES, f"tensor maps of data type {self.data_type}", Kind.UNKNOWN)
        require(0 <= self.swizzle <= 3, f"tensor maps with swizzle mode {self.swizzle}", Kind.UNKNOWN)
        require(1 <= len(self.sizes) <= 5, f"a tensor map of rank {len(self.sizes)}")
        require(all(0 < size <= 2**32 for size in self.sizes), f"a tensor map of sizes {self.sizes}")
        require(all(0 < size <= 256 for size in self.box), f"a tensor map with a box of {self.box}")
        require(self.sizes[0] * self.bits % 8 == 0, "a tensor map whose lines end inside a byte")
        require_aligned(self.address, 16, "a tensor map's address")
        for stride in self.strides:
            require(0 <= stride < 2**40, f"a tensor map with a stride of {stride}")
            require_aligned(stride, 16, "a tensor map's stride")
        require_aligned(self.box[0] * self.bits, 128, "the number of bits in a line of the box")
        if self.is_padded:
            require(self.box[0] == 128 and self.sizes[0] % 128 == 0, "padded lines come in 128 elements")
            require(self.swizzle in (0, 3), "padded lines with a swizzle of less than 128 bytes")
            for value in (self.address, *self.strides):
                require_aligned(value, 32, "a padded tensor map's address or stride")
        if self.swizzle:
            line = self.box[0] * self.bits // 8 << self.is_padded
            require(line <= self.span, f"box lines of {line} bytes in a swizzle of {self.span}")
            require(line == self.span, "box lines shorter than their swizzle", Kind.UNKNOWN)

    @property
    def bits(self) -> int:
        return TYPES[self.data_type][1]

    @property
    def is_padded(self) -> bool:
        """In shared memory, every 8 bytes are followed by a gap of 8."""
        return self.data_type == PADDED

    @property
    def span(self) -> int:
        return 16 << self.swizzle

    def encode(self) -> bytes:
        packed = self.address | (len(self.sizes) - 1) << _RANK
        packed |= TYPES[self.data_type][0] << _TYPE | self.swizzle << _SWIZZLE
        for i, stride in enumerate(self.strides):
            packed |= (stride >> 4) % 2**32 << (_STRIDES + 32 * i) | stride >> 36 << (_STRIDE_TOPS + 4 * i)
        for i, (size, box) in enumerate(zip(self.sizes, self.box, strict=True)):
            packed |= (size - 1) << (_SIZES + 32 * i) | (box - 1) << (_BOX + 8 * i)
        return packed.to_bytes(MAP_BYTES, "little")


@functools.lru_cache(64)
def decode(raw: bytes) -> TensorMap:
    packed = int.from_bytes(raw, "little")

    def field(position: int, bits: int) -> int:
        return packed >> position & ((1 << bits) - 1)

    require(not field(64, 32) & ~_UNDERSTOOD, f"a tensor map's word 2 of {field(64, 32):#x}", Kind.UNKNOWN)
    require(not field(_TRAVERSAL, 24), "a tensor map with traversal strides", Kind.UNKNOWN)
    require(field(_TYPE, 4) in _TYPE_OF_CODE, f"a tensor map's type code {field(_TYPE, 4)}", Kind.UNKNOWN)
    axes = range(field(_RANK, 3) + 1)
    return TensorMap(
        address=field(0, 64),
        data_type=_TYPE_OF_CODE[field(_TYPE, 4)],
        sizes=tuple(field(_SIZES + 32 * i, 32) + 1 for i in axes),
        strides=tuple(
            field(_STRIDES + 32 * i, 32) << 4 | field(_STRIDE_TOPS + 4 * i, 4) << 36 for i in axes[:-1]
        ),
        box=tuple(field(_BOX + 8 * i, 8) + 1 for i in axes),
        swizzle=field(_SWIZZLE, 2),
    )
