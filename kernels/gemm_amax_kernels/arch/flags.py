"""Flags in global memory, by which one CTA tells another that it has written something.

A flag is up if it holds `_UP`, and its reader takes it down again. So the workspace needs no clearing, which
would cost a launch: memory that held other data has those 64 bits only by a chance of 2^-64.

A CTA may wait only for those of lower numbers, which started no later.
"""

import cutlass.cute as cute
from cutlass import Int64

from gemm_amax_kernels.arch import ptx

_UP = 0xFFA5C3D17FB96E2B  # two signalling NaNs in float32, which no arithmetic yields


def put_up(flag: Int64) -> None:
    """Its reader will see what any lane of this warp has written."""
    cute.arch.sync_warp()
    ptx.emit(f"st.release.gpu.global.b64 [$0], {_UP:#x};", flag, when=cute.arch.lane_idx() == 0)


def fence() -> None:
    """The same, for all flags that the warp then gives to `put_up_after_fence`."""
    cute.arch.sync_warp()
    ptx.emit("fence.acq_rel.gpu;")


def put_up_after_fence(flag: Int64) -> None:
    """Each lane has its own."""
    ptx.emit(f"st.relaxed.gpu.global.b64 [$0], {_UP:#x};", flag)


def take_down(flag: Int64) -> None:
    """The whole warp waits until it is up."""
    ptx.emit(
        f"""{{
        .reg .b64 seen;
        .reg .pred down;
        retry:
        ld.acquire.gpu.global.b64 seen, [$0];
        setp.ne.b64 down, seen, {_UP:#x};
        @down bra retry;
        }}""",
        flag,
    )
    cute.arch.sync_warp()
    ptx.emit("st.relaxed.gpu.global.b64 [$0], 0;", flag, when=cute.arch.lane_idx() == 0)
