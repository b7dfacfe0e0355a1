"""Block-scaled models through transformers. Importing this registers `BlockScaledConfig` with it."""

try:
    import transformers.core_model_loading  # noqa: F401
except ImportError as error:
    raise ImportError(
        "gemm_amax.hf needs transformers 5. In your clone of gemm-amax, run: pip install '.[hf]'"
    ) from error

from gemm_amax.hf import _quantizer  # noqa: F401, registers itself
from gemm_amax.hf._config import BlockScaledConfig
from gemm_amax.hf._pretrained import from_pretrained

__all__ = ["BlockScaledConfig", "from_pretrained"]
