"""Streams, CUDA graphs and threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.calls import compiled, wrap
from tests.support.cases import MAIN_FORMATS, Case, bits

BUSY_CYCLES = 400_000_000  # about 0.2 s, far longer than a warm call


def driver_stream(stream):
    from cuda.bindings.driver import CUstream

    return CUstream(stream.cuda_stream)


STREAM_TYPES = [
    pytest.param(lambda stream: stream, id="torch"),
    pytest.param(driver_stream, id="CUstream"),
    pytest.param(lambda stream: stream.cuda_stream, id="int"),
]


def keep_busy(stream):
    with torch.cuda.stream(stream):
        torch.cuda._sleep(BUSY_CYCLES)


def owning_stream(tensor):
    """The stream on which torch's allocator will reuse this tensor's memory."""
    for segment in torch.cuda.memory_snapshot():
        if 0 <= tensor.data_ptr() - segment["address"] < segment["total_size"]:
            return segment["stream"]
    return None


@pytest.mark.gpu
@pytest.mark.parametrize("format", MAIN_FORMATS)
def test_graph_replay_gives_the_new_c_and_a_smaller_amax(format):
    problem = Case(format=format).build("cuda")
    wrap(problem)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        c, amax = wrap(problem)
    graph.replay()
    problem.check_result(c, amax)
    first_amax = amax.item()

    problem.fill("a", 0.5, scale=2.0**-6)
    graph.replay()
    problem.check_result(c, amax)
    assert amax.item() < first_amax


@pytest.mark.gpu
@pytest.mark.parametrize("dlpack", [None, False])
def test_execute_can_be_captured(dlpack):
    problem = Case().build("cuda")
    op = compiled(problem, dlpack=dlpack)
    op.execute(*problem.tensors)
    problem.poison()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        op.execute(*problem.tensors)
    problem.check_untouched()
    for seed in (1, 2):
        problem.randomize(seed)
        problem.poison()
        graph.replay()
        problem.check()


@pytest.mark.gpu
@pytest.mark.parametrize("as_argument", STREAM_TYPES)
def test_wrapper_on_a_side_stream_while_the_current_one_is_busy(as_argument):
    problem = Case().build("cuda")
    side, current = torch.cuda.Stream(), torch.cuda.current_stream()
    stream = as_argument(side)
    torch.cuda.synchronize()
    # The warm-up leaves a large number in the memory that the next amax is likely to get.
    with torch.cuda.stream(side):
        wrap(problem, stream=stream)["amax_tensor"].fill_(1e30)
    torch.cuda.synchronize()

    keep_busy(current)
    c, amax = wrap(problem, stream=stream)
    assert torch.cuda.current_stream() == current
    with torch.cuda.stream(side):
        early_c, early_amax = c.clone(), amax.clone()
    side.synchronize()
    assert not current.query(), "the call waited for the current stream"

    torch.cuda.synchronize()
    problem.check_result(early_c, early_amax)
    problem.check_result(c, amax)
    assert owning_stream(c) == owning_stream(amax) == side.cuda_stream


@pytest.mark.gpu
@pytest.mark.parametrize("dlpack", [None, False])
@pytest.mark.parametrize("as_argument", [*STREAM_TYPES, pytest.param(None, id="current")])
def test_execute_is_ordered_on_its_stream(as_argument, dlpack):
    problem, later = Case().build("cuda"), Case(seed=1).build("cuda")
    op = compiled(problem, dlpack=dlpack)
    op.execute(*problem.tensors)
    problem.poison()
    side = torch.cuda.Stream()
    torch.cuda.synchronize()

    keep_busy(side)
    with torch.cuda.stream(side):
        bits(problem.a).copy_(bits(later.a))
        if as_argument is None:
            op.execute(*problem.tensors)
    if as_argument is not None:
        op.execute(*problem.tensors, current_stream=as_argument(side))
    torch.cuda.synchronize()
    problem.check()


@pytest.mark.gpu
@pytest.mark.parametrize("as_argument", STREAM_TYPES)
def test_pending_workspace_is_not_handed_to_another_stream(as_argument):
    case = Case(2048, 2048, 1024)
    problem = case.build("cuda")
    op = compiled(problem)
    side = torch.cuda.Stream()
    torch.cuda.synchronize()
    op.execute(*problem.tensors, current_stream=as_argument(side))
    torch.cuda.synchronize()
    problem.poison()
    torch.cuda.synchronize()

    keep_busy(side)
    op.execute(*problem.tensors, current_stream=as_argument(side))
    # The sizes of a workspace for both operands, and for each.
    sizes = [2 * rows * case.k for rows in (case.m + case.n, case.m, case.n)]
    bystanders = [torch.full((size,), 0x5A, dtype=torch.uint8, device="cuda") for size in sizes]
    torch.cuda.synchronize()
    assert all((tensor == 0x5A).all() for tensor in bystanders)
    problem.check()


@pytest.mark.gpu
def test_one_operator_on_two_streams_at_once():
    problems = [Case(1024, 1024, 1024, seed=seed).build("cuda") for seed in (0, 1)]
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    op = compiled(problems[0])
    torch.cuda.synchronize()
    for stream in streams:
        keep_busy(stream)
    for _ in range(10):
        for problem, stream in zip(problems, streams, strict=True):
            op.execute(*problem.tensors, current_stream=stream)
    torch.cuda.synchronize()
    for problem in problems:
        problem.check()


def test_wrapper_from_several_threads(device):
    problems = [Case(m=41 + seed % 3, seed=seed).build(device) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(wrap, problems))
    for problem, result in zip(problems, results, strict=True):
        problem.check_result(*result)
