"""A pass means something only if a wrong kernel fails.

Each test breaks one function of the kernel's source, and compiles a case that passes when it is whole.
"""

import pytest

from gemm_amax_kernels.config.tcgen05 import TensorMemoryPlan
from tests.proved.cases import WITH_C, WITHOUT_C

pytestmark = [pytest.mark.proved, pytest.mark.compiler, pytest.mark.slow]

BARRIERS = "gemm_amax_kernels.arch.barriers"
RACE = "potential_race", {"conflicting_accesses_unordered"}


def findings(verdict):
    return verdict.result, {diagnostic["code"] for diagnostic in verdict.diagnostics}


def test_no_wait_for_an_empty_stage(prove, monkeypatch):
    monkeypatch.setattr(f"{BARRIERS}.Pipeline.wait_empty", lambda pipeline, state: None)
    verdict = prove(WITH_C["wrapping_ring"], with_c=False)
    assert findings(verdict) == ("not_wellsynced", {"missing_successful_wait_handoff"})


def test_no_wait_before_a_staging_buffer_is_reused(prove, monkeypatch):
    monkeypatch.setattr("cutlass.cute.arch.cp_async_bulk_wait_group", lambda pending, read: None)
    assert findings(prove(WITH_C["batch"], with_c=False)) == RACE


@pytest.mark.parametrize("error", [-16, 16])
def test_wrong_byte_count(prove, monkeypatch, error):
    from gemm_amax_kernels.arch import barriers

    arrive = barriers.arrive_expecting
    monkeypatch.setattr(barriers, "arrive_expecting", lambda barrier, count: arrive(barrier, count + error))
    assert findings(prove(WITH_C["nvfp4"], with_c=False)) == ("not_wellsynced", {"not_wellsynced"})


def test_accumulator_released_one_chunk_early(prove, monkeypatch):
    case = WITH_C["overlapping_accumulators"]
    early = case.config.tensor_memory.chunks_before_release - 1
    assert early > 0  # or there would be no release at all
    monkeypatch.setattr(TensorMemoryPlan, "chunks_before_release", early)
    assert findings(prove(case, with_c=False)) == RACE


def test_wrong_scale_index(prove, monkeypatch):
    from gemm_amax_kernels.arch import tcgen05

    select = tcgen05.with_scale_byte
    monkeypatch.setattr(tcgen05, "with_scale_byte", lambda instruction, byte: select(instruction, byte ^ 1))
    assert findings(prove(WITH_C["mxfp8"])) == ("equivalence_not_proven", {"not_proven"})


def test_sums_that_are_written_after_the_clusters_barrier(prove, monkeypatch):
    from gemm_amax_kernels.epilogue import narrow as epilogue
    from gemm_amax_kernels.epilogue import tcgen05 as gemm

    leave, store, put_off = gemm.leave_sums, epilogue.store_tokens, []

    def leave_and_store(config, *others):
        with monkeypatch.context() as patch:  # the accumulator is gone by now
            patch.setattr(gemm.tcgen05, "load_chunk", lambda _, columns: [gemm.Float32(1)] * columns)
            leave(*put_off)
        return store(config, *others)

    monkeypatch.setattr(gemm, "leave_sums", lambda *given: put_off.extend(given))
    monkeypatch.setattr(epilogue, "store_tokens", leave_and_store)
    assert findings(prove(WITH_C["split_k"], with_c=False)) == RACE


def test_a_split_that_is_left_out(prove, monkeypatch):
    from gemm_amax_kernels.epilogue import narrow as epilogue

    add = epilogue.add_splits
    monkeypatch.setattr(epilogue, "add_splits", lambda *given: add(*given[:-1], given[-1] - 1))
    assert findings(prove(WITH_C["split_k"])) == ("equivalence_not_proven", {"not_proven"})


def test_a_tile_that_stores_past_the_end_of_its_group(prove, monkeypatch):
    from gemm_amax_kernels.epilogue import output

    store = output._store_as
    monkeypatch.setattr(
        output,
        "_store_as",
        lambda *given: store(*given[:-1], given[-1]._replace(is_inside=given[-1].token < 9)),
    )
    assert findings(prove(WITHOUT_C["groups"], with_c=False)) == RACE
