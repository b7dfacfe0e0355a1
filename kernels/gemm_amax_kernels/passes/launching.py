"""What the passes' launches have in common."""

from typing import NamedTuple

from cutlass import Int32, Int64


class Amax(NamedTuple):
    """The arguments of `amax.prepare`."""

    word: Int64
    is_fresh: Int32


def early(ctas: Int32 | int, *threads: Int32 | int) -> dict[str, object]:
    """Options for a pass that starts while the kernel before it runs, and lets the next do so too.

    It asks for the GEMMs' split between L1 and shared memory, so that it can share an SM with one.
    """
    block = (*threads, 1, 1)[:3]
    return {"grid": (ctas, 1, 1), "block": block, "preferred_smem_carveout": 100, "use_pdl": True}
