"""The cases of `python -m gemm_amax check` reach every route of every architecture."""

import functools

import pytest
import torch

from gemm_amax import _routes
from gemm_amax._build import ARCHS
from gemm_amax._check import trial
from gemm_amax._check.cases import CASES, Setting

pytestmark = [pytest.mark.interpreted, pytest.mark.compiler]
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def cases():
    """Built before any stand-in is installed, so that their right results come from the reference."""
    return [
        case._replace(build=functools.partial(lambda built, *_: built, case.build(Setting(CPU, 128))))
        for case in CASES
    ]


class Reached(Exception):
    pass


@pytest.mark.parametrize("arch", ARCHS)
def test_every_route_takes_a_case(cases, blackwell, arch, monkeypatch):
    def reached(*arguments):
        raise Reached

    blackwell.arch = arch
    monkeypatch.setattr(trial._Alone, "plan", reached)
    for name, problem_type in _routes.names(arch).items():
        own = [case for case in cases if case.problem_type is problem_type]
        with pytest.raises(Reached):
            [trial.run(CPU, name, case) for case in own]


@pytest.mark.slow
@pytest.mark.usefixtures("cublas")
@pytest.mark.parametrize("arch", ["sm_100a", "sm_120a"])
def test_it_passes_on_blackwell(cases, blackwell, arch, monkeypatch):
    blackwell.arch = arch
    monkeypatch.setattr(trial, "_times", lambda *_: "")
    for name, problem_type in _routes.names(arch).items():
        own = [case for case in cases if case.problem_type is problem_type]
        statuses = {trial.run(CPU, name, case).status for case in own}
        assert statuses - {"not taken"} == {"ok"}, name
