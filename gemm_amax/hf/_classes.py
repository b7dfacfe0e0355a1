"""The class that a checkpoint's config names."""

from collections.abc import Iterator
from typing import Any

import transformers
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.models.auto import modeling_auto

_CAUSAL_ENDINGS = ("ForCausalLM", "LMHeadModel")


def named_by(config: Any) -> Any:
    """It, or an auto class that leads to it. Only those load a repository's code, and ask before they do."""
    names = config.architectures or []
    for name in names:
        if found := next(_candidates(config, name), None):
            return found
    # A class that has been renamed since, or a config that names none.
    is_causal = all(name.endswith(_CAUSAL_ENDINGS) for name in names)
    if is_causal and not getattr(config, "is_encoder_decoder", False):
        return AutoModelForCausalLM
    raise ValueError(
        f"auto_class: expected one, since the architectures in the config, {names}, have no class that "
        f"transformers knows for {config.model_type}"
    )


def _candidates(config: Any, name: str) -> Iterator[Any]:
    for auto, code in (getattr(config, "auto_map", None) or {}).items():
        if str(code).endswith("." + name) and hasattr(modeling_auto, auto):
            yield getattr(modeling_auto, auto)
    own = getattr(transformers, name, None)
    is_model = isinstance(own, type) and issubclass(own, PreTrainedModel)
    if is_model and isinstance(config, getattr(own, "config_class", None) or ()):
        yield own
    # What the user has registered, or a language model under the config of a composite one.
    for auto in vars(modeling_auto).values():
        mapping = getattr(auto, "_model_mapping", None) if isinstance(auto, type) else None
        if mapping is not None and type(config) in mapping:
            classes = mapping[type(config)]
            if name in (each.__name__ for each in (classes if isinstance(classes, tuple) else [classes])):
                yield auto
