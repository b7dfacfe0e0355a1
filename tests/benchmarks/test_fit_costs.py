"""The script that fits the table of costs, on a described GPU whose times follow from other constants."""

import json
import runpy
import shutil
import statistics
from pathlib import Path

import pytest
import torch

from api_base import cache, device
from api_base.kernel import Kernel
from api_base.launches import Launches
from benchmarks.fit_costs import fit, measure
from benchmarks.fit_costs.measure import Case
from gemm_amax._core import cost, cost_table
from tests.support.calls import forget_plans

GPU = device.Device("sm_90a", "a stand-in", 132, memory_rate=3.35e6)


@pytest.fixture
def time_case(monkeypatch):
    """Each contender's time is the number of its launches."""
    monkeypatch.setattr(device, "inspect", lambda where: GPU)
    monkeypatch.setattr(cache, "load", lambda config, arch: Kernel(0, 0, 0))
    monkeypatch.setattr(Launches, "run", lambda plan, *_: len(plan.launches))
    monkeypatch.setattr(measure, "POOL_BYTES", 2**24)
    forget_plans()
    weights = measure.Weights(torch.device("cpu"))
    yield lambda case: measure.time_case(case, weights, GPU, lambda all: [calls[-1]() for calls in all])
    forget_plans()


@pytest.mark.parametrize(
    ("case", "launches"),
    [
        (Case("layer", None, "nvfp4", "exact", 16, (1024, 2048)), {"gemv": 1, "narrow in place": 1}),
        (
            Case("gemm", "mxfp8", "mxfp4", "fast", 4096, (2048, 1024)),
            {"dense fast": 3},
        ),
        (Case("gated", "mxfp8", "mxfp4", "fast", 2048, (2048, 1024)), {"fused wide fast": 2}),
        (Case("matmul_fp8", None, "mxfp8", "exact", 8, (1024, 1024)), {"narrow deepspeed": 1}),
        (Case("experts", None, "mxfp4", "exact", 8, (8, 256, 512)), {"grouped narrow in place": 1}),
    ],
    ids=lambda each: getattr(each, "entry", ""),
)
def test_every_entry_has_its_candidates_planned_and_run(time_case, case, launches):
    assert {each["name"]: each["time"] for each in time_case(case)}.items() >= launches.items()


def test_a_fit_lowers_the_regret_and_leaves_other_rows_alone(time_case, tmp_path):
    truth = {
        name: row._replace(k_tile=1.6 * row.k_tile, start=row.start + 3) if "in place" in name else row
        for name, row in cost.CONSTANTS.items()
    }
    file = tmp_path / "costs.json"
    with file.open("w") as lines:
        for rows, k in [(rows, k) for rows in (1, 8, 16, 32) for k in (512, 1024, 4096)]:
            options = time_case(Case("layer", None, "mxfp4", "exact", rows, (2048, k)))
            for option in options:
                option["time"] = sum(cost.formula(each, truth[each.row], 1e9) for each in option["efforts"])
            print(json.dumps({"memory_rate": 1e9, "options": options}), file=lines)
        print('{"error": "a failure"}\n{"options": [{"na', end="", file=lines)
    records = fit.read(file)
    table = fit.fitted(records, cost.CONSTANTS, iterations=200)
    before, after = (statistics.mean(fit.regrets(records, each)) for each in (cost.CONSTANTS, table))
    assert after < 1.01 < 1.05 < before
    assert all(row == cost.CONSTANTS[name] for name, row in table.items() if "mma.sync" in name)

    written = Path(shutil.copy(cost_table.__file__, tmp_path))
    fit.write(table, written)
    assert runpy.run_path(str(written))["TABLE"] == table
