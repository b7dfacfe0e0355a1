"""The native side of a plan, over the stand-in runtime."""

import pytest

from gemm_amax import GemmAmaxSm100
from tests.interpreted.harness import library
from tests.support.calls import compiled
from tests.support.cases import Case

pytestmark = [pytest.mark.interpreted, pytest.mark.compiler]


@pytest.fixture
def warm(blackwell):
    problem = Case(8, 8, 32).build("cpu")
    op = compiled(problem, GemmAmaxSm100)
    op.execute(*problem.tensors)
    problem.poison()
    runtime = library(blackwell.configs[0], blackwell.arch).runtime
    yield op, problem, runtime
    runtime.has_context.value, runtime.refuses_maps.value = 1, 0


def test_a_thread_with_no_context_gets_one_and_launches_once(warm, blackwell):
    op, problem, runtime = warm
    runtime.has_context.value = 0
    op.execute(*problem.tensors)
    problem.check()
    assert len(blackwell.traces) == 2


def test_a_refused_tensor_map_is_an_error_that_the_process_survives(warm):
    op, problem, runtime = warm
    runtime.refuses_maps.value = 1
    with pytest.raises(RuntimeError, match="refused to encode a tensor map"):
        op.execute(*problem.tensors)
    problem.check_untouched()
    runtime.refuses_maps.value = 0
    op.execute(*problem.tensors)
    problem.check()
