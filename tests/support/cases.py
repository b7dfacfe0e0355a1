"""Describe a problem (`Case`), build its tensors (`Problem`) and check a result against the oracle.

Nothing here imports the library, so every back end is held to the same cases. Tensors are built as uint8 and
take their dtype last, because torch has few operations on fp8 and fp4.
"""

import math
import re
from dataclasses import dataclass, fields

import torch

from tests.support import oracle
from tests.support.oracle import E2M1, E4M3, E5M2, E8M0

BOUND = 5e-5  # on ‖C − ref‖ / ‖ref‖
POISON = 0xF5  # finite in every output type, so that an unwritten element cannot pass for a computed NaN
GUARD_BYTES = 256
LARGEST_EXACT_K = 1792  # 2^24 units hold this many of the largest exact product, 96² units


@dataclass(frozen=True)
class Format:
    a: torch.dtype
    b: torch.dtype
    scale: torch.dtype
    block: int


FORMATS = {
    "mxfp8": Format(E4M3, E4M3, E8M0, 32),
    "mxfp8_e5m2": Format(E5M2, E5M2, E8M0, 32),
    "e4m3_e5m2": Format(E4M3, E5M2, E8M0, 32),
    "e5m2_e4m3": Format(E5M2, E4M3, E8M0, 32),
    "mxfp4": Format(E2M1, E2M1, E8M0, 32),
    "mxfp4_block16": Format(E2M1, E2M1, E8M0, 16),
    "nvfp4": Format(E2M1, E2M1, E4M3, 16),
}
MAIN_FORMATS = ("mxfp8", "mxfp4", "nvfp4")
UNPACKED_OUTPUTS = (torch.float32, torch.float16, torch.bfloat16, E4M3, E5M2)
TILES_AND_CLUSTERS = [
    ((tile_m, tile_n), (cluster_m, cluster_n))
    for tile_m in (128, 256)
    for tile_n in (128, 256)
    for cluster_m in (1, 2, 4)
    for cluster_n in (1, 2, 4)
    if tile_m == 128 or cluster_m % 2 == 0
]


def input_majors(format):
    return ("kk",) if FORMATS[format].a == E2M1 else ("kk", "kn", "mk", "mn")


def outputs(format):
    """Every (c_dtype, c_major) that this format may be asked for."""
    unpacked = [(dtype, major) for dtype in UNPACKED_OUTPUTS for major in "nm"]
    return [*unpacked, (E2M1, "n"), (torch.uint8, "n")] if FORMATS[format].a == E2M1 else unpacked


@dataclass(frozen=True)
class Case:
    m: int = 144
    n: int = 160
    k: int = 224
    l: int = 1
    format: str = "mxfp8"
    majors: str = "kk"  # of A, then of B
    c_dtype: torch.dtype = torch.float32
    c_major: str = "n"
    padded: bool = False  # A, B and C are views into larger buffers
    atom_view: bool = True  # else the scales' contiguous form
    fp4_as: torch.dtype = E2M1
    e8m0_as: torch.dtype = E8M0
    scale_padding: int = 0xFF  # NaN in both scale types
    exact: bool = True  # float32 holds every partial sum, so results can be compared for equality
    seed: int = 0

    def __str__(self):
        changed = [f for f in fields(self)[5:] if getattr(self, f.name) != f.default]
        details = [f"{f.name}={getattr(self, f.name)}".replace("torch.", "") for f in changed]
        return "-".join([self.format, f"{self.m}x{self.n}x{self.k}x{self.l}", *details])

    def build(self, device):
        return Problem(self, torch.device(device))


def support_table(**sizes):
    """Every combination of input types, input layouts, output type and output layout."""
    return [
        Case(format=format, majors=majors, c_dtype=c_dtype, c_major=c_major, **sizes)
        for format in FORMATS
        for majors in input_majors(format)
        for c_dtype, c_major in outputs(format)
    ]


def random_case(rng, largest=300):
    """Any valid case, with each extent as ragged as the alignment rules allow."""
    format = rng.choice(list(FORMATS))
    majors = rng.choice(input_majors(format))
    c_dtype, c_major = rng.choice(outputs(format))
    steps = {"m": 1, "n": 1, "k": 1}
    for axis, dtype in [(c_major, c_dtype), *((major, FORMATS[format].a) for major in majors)]:
        per_16_bytes = 32 if oracle.element_type(dtype) == E2M1 else 16 // dtype.itemsize
        steps[axis] = max(steps[axis], per_16_bytes)
    return Case(
        **{axis: step * rng.randint(1, max(1, largest // step)) for axis, step in steps.items()},
        l=rng.randint(1, 3),
        format=format,
        majors=majors,
        c_dtype=c_dtype,
        c_major=c_major,
        padded=rng.random() < 0.5,
        atom_view=rng.random() < 0.5,
        fp4_as=rng.choice([E2M1, torch.uint8]),
        e8m0_as=rng.choice([E8M0, torch.uint8, torch.int8]),
        scale_padding=rng.randrange(256),
        seed=rng.randrange(2**31),
    )


def allocate(rows, columns, l, dtype, device, *, row_major=True, padded=False, fill=POISON, guard=0):
    """A (rows, columns, L) matrix in a buffer filled with one byte. Packed fp4 halves the columns."""
    if oracle.element_type(dtype) == E2M1:
        columns //= 2
    outer, inner = (rows, columns) if row_major else (columns, rows)
    gap = 16 // dtype.itemsize if padded else 0
    pitch = inner + 3 * gap
    batch = outer * pitch + 5 * gap
    buffer = torch.full(((gap + l * batch) * dtype.itemsize + guard,), fill, dtype=torch.uint8, device=device)
    strides = (pitch, 1, batch) if row_major else (1, pitch, batch)
    return buffer.view(dtype).as_strided((rows, columns, l), strides, gap)


def storage_bytes(tensor):
    """The whole buffer behind a tensor, as a flat uint8 view."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def view_like(buffer, tensor):
    """`tensor`'s dtype and layout over another flat uint8 buffer."""
    return buffer.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def copy_to(tensor, device):
    """A copy with the same strides and the same surrounding bytes."""
    return view_like(storage_bytes(tensor).to(device, copy=True), tensor)


def bits(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.dtype.itemsize])


def naming(argument):
    """A pattern for error messages about this argument. The article "a" does not count."""
    name = re.escape(argument)
    return rf"^{name}\b|`{name}`" if len(name) == 1 else rf"\b{name}\b"


class Problem:
    """Random operands with scales that differ by block, a poisoned C, and an amax of -inf."""

    def __init__(self, case, device):
        if case.exact and case.k > LARGEST_EXACT_K:
            raise ValueError(f"sums over K = {case.k} need not be exact")
        self.case, self.device, self.format = case, device, FORMATS[case.format]
        self.a, self.sfa = self._allocate_operand(case.m, self.format.a, case.majors[0])
        self.b, self.sfb = self._allocate_operand(case.n, self.format.b, case.majors[1])
        layout = {"row_major": case.c_major == "n", "padded": case.padded, "guard": GUARD_BYTES}
        self.c = allocate(case.m, case.n, case.l, case.c_dtype, device, **layout)
        self.amax = torch.full((1, 1, 1), -math.inf, device=device)
        self.randomize(case.seed)

    @property
    def inputs(self):
        return self.a, self.b, self.sfa, self.sfb

    @property
    def tensors(self):
        return *self.inputs, self.c, self.amax

    def _allocate_operand(self, rows, dtype, major):
        case = self.case
        dtype = case.fp4_as if dtype == E2M1 else dtype
        layout = {"row_major": major == "k", "padded": case.padded, "fill": 0xFF}
        operand = allocate(rows, case.k, case.l, dtype, self.device, **layout)
        shape = (case.l, math.ceil(rows / 128), math.ceil(case.k / (4 * self.format.block)), 32, 4, 4)
        scales = torch.full(shape, case.scale_padding, dtype=torch.uint8, device=self.device)
        if case.atom_view:
            scales = scales.permute(3, 4, 1, 5, 2, 0)
        return operand, scales.view(case.e8m0_as if self.format.scale == E8M0 else self.format.scale)

    def full(self, side, value, *, scales=False):
        """A float64 (rows, K, L) for `write`, or (rows, blocks, L) for `write_scales`."""
        rows = self.case.m if side == "a" else self.case.n
        columns = math.ceil(self.case.k / self.format.block) if scales else self.case.k
        return torch.full((rows, columns, self.case.l), value, dtype=torch.float64, device=self.device)

    def write(self, side, values):
        """Set the elements of "a" or "b" in place, from values or from uint8 codes."""
        dtype = getattr(self.format, side)
        codes = values if values.dtype == torch.uint8 else oracle.encode(values, dtype)
        if dtype == E2M1:
            codes = codes[:, 0::2] | (codes[:, 1::2] << 4)
        bits(getattr(self, side)).copy_(codes)

    def write_scales(self, side, values):
        """Set the scales of "a" or "b" in place, from values or from uint8 codes."""
        codes = values if values.dtype == torch.uint8 else oracle.encode(values, self.format.scale)
        offsets = oracle.scale_offsets(*codes.shape[:2], self.device)
        oracle.scale_bytes(getattr(self, "sf" + side))[:, offsets] = codes.permute(2, 0, 1)

    def fill(self, side, element, scale=1.0):
        self.write(side, self.full(side, element))
        self.write_scales(side, self.full(side, scale, scales=True))

    def randomize(self, seed):
        generator = torch.Generator(self.device).manual_seed(seed)
        for side in "ab":
            # Exact cases keep to e2m1's values, which both fp8 types hold too.
            grid = E2M1 if self.case.exact else getattr(self.format, side)
            normal = self.full(side, 0.0).normal_(std=2.0, generator=generator)
            self.write(side, oracle.round_to(normal, grid))
            choices = torch.tensor(self._scale_choices(), dtype=torch.float64, device=self.device)
            picks = self.full(side, 0.0, scales=True).long().random_(len(choices), generator=generator)
            self.write_scales(side, choices[picks])

    def _scale_choices(self):
        """Small enough that most of an exact C lies within fp4's range."""
        if self.format.scale == E8M0:
            return [2.0**exponent for exponent in (range(-4, -1) if self.case.exact else range(-8, 3))]
        return [2 / 32, 3 / 32, 4 / 32, 6 / 32, 8 / 32] if self.case.exact else oracle.VALUES[E4M3][1:0x48]

    def poison(self):
        storage_bytes(self.c).fill_(POISON)
        self.amax.fill_(-math.inf)

    def reference(self):
        return oracle.gemm(*self.inputs, self.format.block)

    def check(self):
        """C and amax are right, and no byte around C was written."""
        self.check_result(self.c, self.amax)
        surroundings = storage_bytes(self.c).clone()
        poison = torch.full_like(surroundings, POISON)
        bits(view_like(surroundings, self.c)).copy_(bits(view_like(poison, self.c)))
        assert torch.equal(surroundings, poison), "bytes outside C were written"

    def check_result(self, c, amax):
        assert (c.dtype, c.shape, c.device) == (self.c.dtype, self.c.shape, self.c.device)
        assert (amax.dtype, amax.device) == (torch.float32, self.c.device)
        (check_exact if self.case.exact else check_close)(c, amax, self.reference())

    def check_untouched(self):
        assert (storage_bytes(self.c) == POISON).all(), "C was written"
        assert self.amax.item() == -math.inf, "amax was written"


def assert_identical(actual, expected):
    assert actual.shape == expected.shape
    wrong = (~oracle.identical(actual, expected)).nonzero()
    assert len(wrong) == 0, (
        f"{len(wrong)} of {actual.numel()} differ, from {wrong[0].tolist()} to {wrong[-1].tolist()}; "
        f"the first is {actual[tuple(wrong[0])].item()}, not {expected[tuple(wrong[0])].item()}"
    )


def check_exact(c, amax, reference):
    accumulated = oracle.round_to(reference, torch.float32)
    assert_identical(oracle.read(c), oracle.round_to(accumulated, c.dtype))
    actual, expected = amax.item(), oracle.amax(accumulated)
    assert actual == expected or (math.isnan(actual) and math.isnan(expected))


def check_close(c, amax, reference):
    actual, largest = oracle.read(c), oracle.amax(reference)
    assert abs(amax.item() - largest) <= BOUND * largest
    if c.dtype == torch.float32:
        assert ((actual - reference).norm() / reference.norm()).item() <= BOUND
        assert amax.item() == oracle.amax(actual)
    else:
        # Each element is the rounding of a number within the bound of the true one.
        low, high = (oracle.round_to(reference + sign * BOUND * largest, c.dtype) for sign in (-1, 1))
        assert_identical(actual, actual.clamp(low, high).nan_to_num())
