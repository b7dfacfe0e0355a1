"""Reading quantized weights from checkpoints, bit for bit."""

import contextlib
import os
from pathlib import Path
from typing import cast

from tqdm.auto import tqdm

from api_base import checks
from gemm_amax._checkpoint.checkpoint import Checkpoint
from gemm_amax._checkpoint.sources import find_sources
from gemm_amax._tensor.tensor import BlockScaledTensor

_SECONDS_BEFORE_PROGRESS = 2


def load_quantized(path: str | os.PathLike[str]) -> dict[str, BlockScaledTensor]:
    """The quantized weights of a safetensors file, folder or index file, on the CPU, by layer name.

    It reads FP8, MXFP8, MXFP4 and NVFP4 as ModelOpt, compressed-tensors, transformers, DeepSeek, gpt-oss and
    our layers' `state_dict` write them, without requantizing, and leaves out tensors that are not quantized.
    Any other scheme is a ValueError, and so is FP8 with block scales that no format can hold.
    """
    checks.require(isinstance(path, str | os.PathLike), "path", "a file or folder", type(path).__name__)
    with contextlib.ExitStack() as stack:
        sources = find_sources(Checkpoint.from_path(Path(path), stack))
        if not sources:
            raise ValueError(f"{path}: has no MXFP8, MXFP4, NVFP4 or FP8 weight in a known convention")
        if formless := [source for source in sources if source.format is None]:
            raise ValueError(
                f"{formless[0].key}: no format holds its block scales, as MXFP8 needs a power of two "
                "for every 32 elements of a row, and fp8_block one for every 128 of e4m3 "
                f"({len(formless)} of {len(sources)} weights are so); "
                "gemm_amax.hf.from_pretrained expands such weights to 16 bits"
            )
        progress = stack.enter_context(
            tqdm(sources, "Loading", unit="layer", disable=None, delay=_SECONDS_BEFORE_PROGRESS)
        )
        return {source.layer: cast(BlockScaledTensor, source.read()) for source in progress}
