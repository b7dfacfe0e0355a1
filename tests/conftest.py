import sys

import pytest
import torch

pytest.register_assert_rewrite("tests.support.cases")

# The CPU cases are small. On a busy machine, threads that wait for each other make them several times slower.
torch.set_num_threads(1)

from tests.support.calls import LARGE_KERNELS, preferring  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="without a GPU, fail the tests that need one")


@pytest.hookimpl(tryfirst=True)  # before any skipif
def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        if item.config.getoption("--require-gpu"):
            pytest.fail("--require-gpu: torch finds no CUDA device", pytrace=False)
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("compiler") and sys.platform != "linux":
        pytest.skip("the CuTe DSL exists only for Linux")


def pytest_collection_modifyitems(items):
    def wanted(item):
        device = item.callspec.params.get("device") if hasattr(item, "callspec") else None
        return device not in LARGE_KERNELS or item.get_closest_marker("every_route")

    items[:] = filter(wanted, items)


@pytest.fixture(
    params=["cpu", *(pytest.param(gpu, marks=pytest.mark.gpu) for gpu in ("cuda", *LARGE_KERNELS))]
)
def device(request):
    if request.param not in LARGE_KERNELS:
        yield request.param
        return
    with preferring(request.param):
        yield "cuda"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def grouping_device(request):
    """`device`, for products that Hopper's large kernels for one matrix never take."""
    return request.param
