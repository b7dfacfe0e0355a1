import torch

from gemm_amax import quantize
from gemm_amax._api import ops

FORMATS = ["fp8_block", "mxfp8", "mxfp8_e5m2"]


def check_both_ways(x, format):
    """Every byte is that of two calls of `quantize`, padding included."""
    apart = [quantize(each, format) for each in (x, x.t())]
    expected = [part for q in apart for part in (q._elements, q._blocked_scales)]
    for got, wanted in zip(ops.quantize_both_ways(x, format), expected, strict=True):
        assert torch.equal(got, wanted)
