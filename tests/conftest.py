import sys

import pytest
import torch

pytest.register_assert_rewrite("tests.cases")

# The CPU cases are small. On a busy machine, threads that wait for each other make them several times slower.
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("compiler") and sys.platform != "linux":
        pytest.skip("the CuTe DSL exists only for Linux")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
