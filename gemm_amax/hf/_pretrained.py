"""The one line that loads a quantized checkpoint."""

import copy
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import CONFIG_NAME, find_adapter_config_file, is_peft_available

from api_base import checks
from gemm_amax._api.arguments import PRECISIONS
from gemm_amax._checkpoint import configs
from gemm_amax._checkpoint.files import read_json
from gemm_amax.hf import _classes
from gemm_amax.hf._config import AsStored, BlockScaledConfig
from gemm_amax_kernels.config.formats import FORMATS

# Where to find files and code. The configuration and the model both need them.
_FILE_ARGUMENTS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
_HUB_ARGUMENTS = (*_FILE_ARGUMENTS, "code_revision", "trust_remote_code")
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
    adapter's folder gives the base model that it names, with the adapter.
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

    base, task = _base_and_task(name_or_path, kwargs)
    config, kwargs = _load_config(base, kwargs, is_of_adapter=base is not name_or_path)
    configs.check(f"the config of {base}", config.to_dict())  # before any weight is downloaded
    if auto_class is None:
        auto_class = _classes.FOR_TASKS.get(task) or _classes.named_by(config)
    if isinstance(auto_class, type) and issubclass(auto_class, PreTrainedModel):
        kwargs.pop("code_revision", None)  # which only auto classes take
    # With these, transformers would hand the checkpoint to another quantizer.
    theirs = [vars(each).pop(name, None) for each in _nested(config) for name in configs.SECTIONS]
    request = AsStored(overrides, dense, any(theirs))
    return auto_class.from_pretrained(name_or_path, config=config, quantization_config=request, **kwargs)


def _base_and_task(name_or_path: Any, kwargs: dict[str, Any]) -> tuple[Any, str | None]:
    """Where transformers will take the model from, and the `task_type` of the adapter that it will add."""
    where = {name: kwargs[name] for name in _FILE_ARGUMENTS if name in kwargs}
    if (file := find_adapter_config_file(os.fspath(name_or_path), **where)) is None:
        return name_or_path, None
    if not is_peft_available():
        raise ImportError(f"{name_or_path}: has an adapter, which needs peft. Run: pip install peft")
    adapter = read_json(Path(file))
    base = (
        name_or_path if Path(name_or_path, CONFIG_NAME).exists() else adapter.get("base_model_name_or_path")
    )
    if not base:
        raise ValueError(
            f"{file}: names no base model. Load that first, and then call its `load_adapter` with this folder"
        )
    return base, adapter.get("task_type")


def _load_config(
    name_or_path: Any, kwargs: dict[str, Any], is_of_adapter: bool
) -> tuple[Any, dict[str, Any]]:
    """Returns the keywords that are left for the model too."""
    config = kwargs.pop("config", None)
    if isinstance(config, PreTrainedConfig):
        return copy.deepcopy(config), kwargs
    shared = {name: kwargs[name] for name in _HUB_ARGUMENTS if name in kwargs}
    withheld = (*_MODEL_ARGUMENTS, "revision") if is_of_adapter else _MODEL_ARGUMENTS
    own = {name: kwargs.pop(name) for name in withheld if name in kwargs}
    config, unused = AutoConfig.from_pretrained(config or name_or_path, return_unused_kwargs=True, **kwargs)
    return config, {name: value for name, value in unused.items() if name in kwargs} | shared | own


def _nested(config: Any) -> Iterator[Any]:
    yield config
    for value in list(vars(config).values()):
        if isinstance(value, PreTrainedConfig):
            yield from _nested(value)
