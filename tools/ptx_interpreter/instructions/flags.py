"""Flags in global memory, by which a cluster hands its results to another.

Clusters run one after another, so the order of their accesses needs no model. See `launch.run`.
"""

from tools.ptx_interpreter.instructions import loads
from tools.ptx_interpreter.instructions.table import instruction

_WORD = "gpu.(<space>global)(<count>).(<type>b32|b64)"

instruction(f"ld.acquire.{_WORD}", 2)(loads.load)
instruction(f"st.(release|relaxed).{_WORD}", 2)(loads.store)
instruction("fence.acq_rel.gpu", 0)(lambda warp, op: None)
