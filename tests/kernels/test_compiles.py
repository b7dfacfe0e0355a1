"""Every kernel compiles for each of its targets, and none spills registers."""

import re
import struct

import pytest

from gemm_amax._build import ARCHS, all_kernels

pytestmark = [pytest.mark.compiler, pytest.mark.filterwarnings("error::DeprecationWarning")]

# A record in a cubin's .nv.info section: EIATTR_FRAME_SIZE, its length, a symbol, the size in bytes.
FRAME_SIZE = re.compile(rb"\x04\x11\x08\x00.\x00\x00\x00(....)", re.DOTALL)
QUICK_STEP = 13  # shares no factor with the number of tiles, layouts or outputs

KERNELS = [
    pytest.param(
        config, arch, id=f"{arch}-{config.name}", marks=[pytest.mark.slow] * bool(index % QUICK_STEP)
    )
    for arch in ARCHS
    for index, config in enumerate(all_kernels(arch))
]


@pytest.mark.parametrize(("config", "arch"), KERNELS)
def test_compiles_with_no_stack_frame(config, arch, tmp_path):
    from api_base import compiler

    cubin = compiler.trace(config, arch, tmp_path).cubin.read_bytes()
    assert {struct.unpack("<I", size)[0] for size in FRAME_SIZE.findall(cubin)} == {0}
