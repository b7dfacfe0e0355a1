"""The library's public entries, applied to a `Problem`."""

import os
import subprocess
import sys
from pathlib import Path

import torch

from gemm_amax import GemmAmax, GemmAmaxSm90, GemmAmaxSm100, gemm_amax_wrapper

ROOT = Path(__file__).resolve().parent.parent


def native_class():
    """The class of the GPU at hand."""
    return GemmAmaxSm90 if torch.cuda.get_device_capability()[0] == 9 else GemmAmaxSm100


def compiled(problem, cls=GemmAmax, **options):
    op = cls(*problem.tensors, sf_vec_size=problem.format.block, **options)
    assert op.check_support() is True
    op.compile()
    return op


def run(problem, cls=GemmAmax, **options):
    """The whole life cycle, into the problem's own C and amax."""
    compiled(problem, cls, **options).execute(*problem.tensors)
    return problem


def wrap(problem, wrapper=gemm_amax_wrapper, **options):
    case = problem.case
    return wrapper(
        *problem.inputs,
        c_major=case.c_major,
        c_dtype=case.c_dtype,
        sf_vec_size=problem.format.block,
        **options,
    )


def python(*arguments, cwd=ROOT, launcher=(), **environment):
    """Run Python in a new process that inherits this one's environment, and return what it printed."""
    command = [*launcher, sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, f"{command} failed:\n{done.stdout[-6000:]}\n{done.stderr[-6000:]}"
    return done.stdout
