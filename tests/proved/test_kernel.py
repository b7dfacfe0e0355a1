"""sentryward's proofs. Only a full pass counts: a refusal or a timeout fails like a finding."""

import pytest

from tests.proved.cases import WITH_C, WITHOUT_C

pytestmark = [pytest.mark.proved, pytest.mark.compiler]

QUICK = "pair"
SAFE = {"synchronization": "passed", "memory": "passed"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == QUICK else pytest.mark.slow) for name in WITH_C]
)
def test_barriers_memory_and_c(prove, name):
    assert prove(WITH_C[name]) == ("verified", SAFE | {"equivalence": "passed"}, [], [])


@pytest.mark.slow
@pytest.mark.parametrize("name", WITHOUT_C)
def test_barriers_and_memory(prove, name):
    verdict = prove(WITHOUT_C[name], with_c=False)
    assert verdict == ("race_free", SAFE | {"equivalence": "not_requested"}, [], [])
