"""The one line that loads a quantized checkpoint."""

import copy
import functools
import os
from collections.abc import Iterator
from typing import Any

from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from api_base import checks
from gemm_amax._api.arguments import PRECISIONS
from gemm_amax._checkpoint import configs
from gemm_amax.hf import _adapter, _classes
from gemm_amax.hf._config import AsStored, BlockScaledConfig
from gemm_amax_kernels.config.formats import FORMATS

# Where to find files and code. The configuration and the model both need them.
_HUB_ARGUMENTS = (*_adapter.FILE_ARGUMENTS, "code_revision", "trust_remote_code")
# AutoConfig would take these for its own.
_MODEL_ARGUMENTS = ("dtype", "torch_dtype")
_AS_SAVED: Any = ...


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    auto_class: Any = None,
    activations: str | None = _AS_SAVED,
    precision: str = _AS_SAVED,
    **kwargs: Any,
) -> Any:
    """A transformers model whose layers hold a checkpoint's quantized weights, bit for bit.

    It reads ModelOpt, compressed-tensors, gpt-oss, FP8, and whatever we saved. `activations` and `precision`
    default to what a model of ours was saved with, and otherwise to None and "exact". `auto_class` defaults
    to the class that the config names, and other keywords go to its `from_pretrained`. With a
    `BlockScaledConfig` among them, dense layers are quantized too, and those in block FP8 are converted. An
    adapter's folder gives a PeftModel, around the base model that it names.
    """
    given = {"activations": activations, "precision": precision}
    overrides = {name: value for name, value in given.items() if value is not _AS_SAVED}
    checks.one_of("activations", overrides.get("activations"), (None, *FORMATS))
    checks.one_of("precision", overrides.get("precision", "exact"), PRECISIONS)
    is_path = isinstance(name_or_path, str | os.PathLike)
    checks.require(is_path, "name_or_path", "a model's name or folder", type(name_or_path).__name__)
    dense = kwargs.pop("quantization_config", None)
    is_ours = dense is None or isinstance(dense, BlockScaledConfig)
    checks.require(is_ours, "quantization_config", "None or a BlockScaledConfig", type(dense).__name__)
    is_a_class = auto_class is None or hasattr(auto_class, "from_pretrained")
    checks.require(is_a_class, "auto_class", "None or a class with from_pretrained", repr(auto_class))
    load = functools.partial(_load, overrides, dense)
    return _adapter.with_adapter(load, os.fspath(name_or_path), auto_class, kwargs)


def _load(
    overrides: dict[str, Any], dense: Any, name_or_path: str, auto_class: Any, kwargs: dict[str, Any]
) -> Any:
    config, kwargs = _load_config(name_or_path, kwargs)
    configs.check(f"the config of {name_or_path}", config.to_dict())  # before any weight is downloaded
    if auto_class is None:
        auto_class = _classes.named_by(config)
    if isinstance(auto_class, type) and issubclass(auto_class, PreTrainedModel):
        kwargs.pop("code_revision", None)  # which only auto classes take
    # With these, transformers would hand the checkpoint to another quantizer.
    theirs = [vars(each).pop(name, None) for each in _nested(config) for name in configs.SECTIONS]
    request = AsStored(overrides, dense, any(theirs))
    return auto_class.from_pretrained(name_or_path, config=config, quantization_config=request, **kwargs)


def _load_config(name_or_path: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns the keywords that are left for the model too."""
    config = kwargs.pop("config", None)
    if isinstance(config, PreTrainedConfig):
        return copy.deepcopy(config), kwargs
    shared = {name: kwargs[name] for name in _HUB_ARGUMENTS if name in kwargs}
    own = {name: kwargs.pop(name) for name in _MODEL_ARGUMENTS if name in kwargs}
    config, unused = AutoConfig.from_pretrained(config or name_or_path, return_unused_kwargs=True, **kwargs)
    return config, {name: value for name, value in unused.items() if name in kwargs} | shared | own


def _nested(config: Any) -> Iterator[Any]:
    yield config
    for value in list(vars(config).values()):
        if isinstance(value, PreTrainedConfig):
            yield from _nested(value)
