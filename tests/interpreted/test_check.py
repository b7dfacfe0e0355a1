"""The cases of `python -m gemm_amax check` reach every route of every architecture."""

import functools

import pytest
import torch

from gemm_amax import _routes
from gemm_amax._api import grouped_product
from gemm_amax._build import ARCHS
from gemm_amax._check import trial
from gemm_amax._check.cases import CASES

pytestmark = [pytest.mark.interpreted, pytest.mark.compiler]
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def cases():
    """Built before any stand-in is installed, so that their right results come from the reference."""
    return [
        case._replace(build=functools.partial(lambda built, *_: built, case.build(CPU, 128)))
        for case in CASES
    ]


class Reached(Exception):
    pass


@pytest.mark.parametrize("arch", ARCHS)
def test_every_route_takes_a_case(cases, blackwell, arch, monkeypatch):
    def reached(*arguments):
        raise Reached

    def not_composed(*arguments):
        raise NotImplementedError

    blackwell.arch = arch
    monkeypatch.setattr(trial._Alone, "plan", reached)
    monkeypatch.setattr(grouped_product, "_by_passes", not_composed)  # or a case that is not taken would run
    for index, route in enumerate(_routes.TABLE[arch].routes):
        own = [case for case in cases if case.problem_type is route.problem_type]
        with pytest.raises(Reached):
            [trial.run(CPU, index, case) for case in own]


@pytest.mark.slow
@pytest.mark.usefixtures("cublas")
@pytest.mark.parametrize("arch", ["sm_100a", "sm_120a"])
def test_it_passes_on_blackwell(cases, blackwell, arch, monkeypatch):
    blackwell.arch = arch
    monkeypatch.setattr(trial, "_microseconds", lambda *_: 0.0)
    for index, route in enumerate(_routes.TABLE[arch].routes):
        own = [case for case in cases if case.problem_type is route.problem_type]
        statuses = {trial.run(CPU, index, case).status for case in own}
        assert statuses - {"not taken"} == {"ok"}, type(route).__name__
