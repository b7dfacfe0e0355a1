"""mbarriers, and the pipeline of buffers that a producer and a consumer pass between them."""

from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Int32, Uint32

from gemm_amax_kernels.arch import ptx

BARRIER_BYTES = 8


def init(barrier: Int32, arrivals: Any) -> None:
    ptx.emit("mbarrier.init.shared::cta.b64 [$0], $1;", barrier, Int32(arrivals))


def wait(barrier: Int32, parity: Uint32) -> None:
    """Block until the phase of this parity is over."""
    ptx.emit(
        """{
        .reg .pred over;
        retry:
        mbarrier.try_wait.parity.shared::cta.b64 over, [$0], $1;
        @!over bra retry;
        }""",
        barrier,
        parity,
    )


def arrive(barrier: Int32, when: Any = None) -> None:
    ptx.emit("mbarrier.arrive.shared::cta.b64 _, [$0];", barrier, when=when)


def arrive_expecting(barrier: Int32, copied_bytes: int | Int32, when: Any = None) -> None:
    """Arrive, and hold the phase open until TMA has delivered that many bytes."""
    ptx.emit(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", barrier, Int32(copied_bytes), when=when
    )


def in_cta(address: Int32, rank: Int32) -> Int32:
    """The same place in the shared memory of another CTA of the cluster."""
    return ptx.compute(Int32, "mapa.shared::cluster.u32 $0, $1, $2;", address, rank)


def arrive_in_cta(barrier: Int32, rank: Int32, when: Any = None) -> None:
    ptx.emit("mbarrier.arrive.shared::cluster.b64 _, [$0];", in_cta(barrier, rank), when=when)


def sync_cluster() -> None:
    cute.arch.cluster_arrive()
    cute.arch.cluster_wait()


def sync_shared_memory() -> None:
    """`sync_cluster` for shared memory alone, which spares a fence of the whole GPU: 0.3 µs on an H200."""
    arrive_for_shared_memory()
    cute.arch.cluster_wait()


def arrive_for_shared_memory() -> None:
    """Its first half."""
    ptx.emit("fence.release.sync_restrict::shared::cta.cluster;")
    cute.arch.cluster_arrive_relaxed()


def meet_cluster() -> None:
    """`sync_cluster`, where no access to memory has to be ordered."""
    cute.arch.cluster_arrive_relaxed()
    cute.arch.cluster_wait()


class Pipeline(NamedTuple):
    """`stages` buffers, each with a "full" and an "empty" barrier.

    Both sides count the buffers they have handled. That count, the `state`, gives the stage and the
    barrier's phase, so the pipeline has no state of its own.
    """

    barriers: Int32
    stages: int

    def init(self, fillers: Any, drainers: Any) -> None:
        for state in range(self.stages):
            init(self.full(state), fillers)
            init(self.empty(state), drainers)

    def end(self) -> Int32:
        return self.barriers + 2 * self.stages * BARRIER_BYTES

    def stage(self, state: Any) -> Int32:
        return Int32(Uint32(state) % self.stages)

    def full(self, state: Any) -> Int32:
        return self.barriers + self.stage(state) * BARRIER_BYTES

    def empty(self, state: Any) -> Int32:
        return self.full(state) + self.stages * BARRIER_BYTES

    def wait_full(self, state: Any) -> None:
        wait(self.full(state), self.phase(state))

    def wait_empty(self, state: Any) -> None:
        # This waits for the previous phase. A new barrier counts "phase -1" as over, so the first is free.
        wait(self.empty(state), self.phase(state) ^ 1)

    def release(self, state: Any, ctas: int = 1, when: Any = True) -> None:
        """Once for the warp."""
        if ctas == 1:
            arrive(self.empty(state), when=(cute.arch.lane_idx() == 0) & when)
        else:
            self.release_in_cluster(state, ctas, when)

    def release_in_cluster(self, state: Any, ctas: Any, when: Any = True) -> None:
        """For a stage that the producers of 1 or 2 CTAs write to. Lane i tells that of CTA i."""
        lane = cute.arch.lane_idx()
        arrive_in_cta(self.empty(state), lane & (ctas - 1), when=(lane < ctas) & when)

    def phase(self, state: Any) -> Uint32:
        return (Uint32(state) // self.stages) & 1
