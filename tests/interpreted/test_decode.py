"""The decoding pass by itself, since the interpreter does not run the GEMM that follows it."""

import pytest
import torch

from api_base import device, launches
from gemm_amax_kernels.config.arguments import Layout, Sizes, Strides
from gemm_amax_kernels.config.formats import BF16, F16, WeightByte
from gemm_amax_kernels.config.passes import DecodeConfig
from gemm_amax_kernels.config.weights import DeepSpeedWeights

pytestmark = [pytest.mark.compiler, pytest.mark.interpreted]


def values_of(codes: torch.Tensor, byte: WeightByte) -> torch.Tensor:
    if byte == WeightByte.E4M3:
        return codes.view(torch.float8_e4m3fn).float()
    exponent, mantissa = (codes >> 3 & 15).float(), (codes & 7).float()
    size = 2 ** (exponent - 7) * (1 + mantissa / 8)
    if byte == WeightByte.SUBNORMALS:
        size = torch.where(exponent == 0, mantissa * 2.0**-9, size)
    return torch.where(codes >= 128, -size, size)


@pytest.mark.parametrize(
    ("byte", "number", "dtype"),
    [
        (WeightByte.E4M3, BF16, torch.bfloat16),
        (WeightByte.NO_SUBNORMALS, F16, torch.float16),
        (WeightByte.SUBNORMALS, BF16, torch.bfloat16),
    ],
)
def test_deepspeed_weights_whose_groups_straddle_rows(hopper, byte, number, dtype):
    k, padded_k, n, group = 261, 264, 80, 48
    codes = torch.randint(0, 256, (k, n), dtype=torch.uint8)
    scales = torch.rand(k * n // group) + 0.5
    decoded = torch.full((n, padded_k), 7.0, dtype=dtype)

    (b, sfb, b_decoded), layout = launches.addresses(3), Layout(Strides(n, 0), 0, 0)
    buffers, strides = (0, b, 0, sfb, 0, b_decoded, 0, 0), Strides(2 * padded_k, 0)
    config = DecodeConfig(DeepSpeedWeights(byte), number, has_a=False)
    launch = (config, *buffers, Sizes(0, n, k, 1), layout, layout, strides, strides, group)
    launches.Launches(device.inspect(codes.device), [launch]).run((codes, scales, decoded))

    expected = (values_of(codes, byte).view(-1, group) * scales[:, None]).view(k, n).T.to(dtype)
    torch.testing.assert_close(decoded[:, :k], expected, rtol=0, atol=0, equal_nan=True)
    assert not decoded[:, k:].any()
