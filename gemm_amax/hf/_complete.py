"""Whether a checkpoint has all of a model's tensors. transformers would draw the others at random."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import transformers
from transformers.core_model_loading import Concatenate

from gemm_amax.hf._contents import Contents
from gemm_amax.hf._mapping import Bundle

# Only training reads these, and published checkpoints often lack them.
_FOR_TRAINING = r"(^|\.)(num_batches_tracked|masked_spec_embed|_extra_state)$"
_NUMBERED = re.compile(r"(.*\.)(\d+)(\..*)")


def check(model: Any, contents: Contents) -> None:
    """A new head is no fault, and neither is a part of the checkpoint that this class leaves out."""
    ties = model.all_tied_weights_keys
    for name in (*ties, *ties.values()):
        if contents.is_quantized(name):
            raise ValueError(
                f"{name}: is quantized, but tied to another weight; pass tie_word_embeddings=False"
            )
    missing = set(_missing(model, contents))
    for name, parameter in contents.parameters.items():
        if name in missing:
            homeless = [source.key for bundle in contents.homeless for source in contents.sources_of(bundle)]
            instead = f", and the model has no place for the quantized {homeless[0]}" if homeless else ""
            raise ValueError(f"{name}: the checkpoint has no tensor for it{instead}")
        if name in contents.bundles:
            _check_parts(name, tuple(parameter.shape), contents.bundles[name])


def _missing(model: Any, contents: Contents) -> Iterator[str]:
    optional = [
        _FOR_TRAINING,
        *(model._keys_to_ignore_on_load_missing or ()),
        *(re.escape(name) + "$" for name in model._keys_to_ignore_on_save or ()),
    ]
    has_new_head, ties = _has_new_head(model), model.all_tied_weights_keys
    begun = {name.rpartition(".")[0] for name in contents.bundles if name not in ties}
    for names in _names_of_each_tensor(model):
        if any(name in contents.bundles or re.search("|".join(optional), name) for name in names):
            continue
        is_new = all(_is_in_a_head(model, name) and name.rpartition(".")[0] not in begun for name in names)
        if not (has_new_head and is_new):
            yield from names


def _names_of_each_tensor(model: Any) -> list[list[str]]:
    """A checkpoint needs only one of them. While a model loads, its ties are declared but not yet made."""
    state, ties = model.state_dict(keep_vars=True), model.all_tied_weights_keys
    names: dict[Hashable, list[str]] = defaultdict(list)
    for name, tensor in state.items():
        names[id(state.get(ties.get(name), tensor))].append(name)
    return list(names.values())


def _has_new_head(model: Any) -> bool:
    """Whether the checkpoint was saved for another task. All models that generate have the same."""
    saved = model.config.architectures or []
    if type(model).__name__ in saved:
        return False
    classes = [getattr(transformers, name, type(model)) for name in saved]
    return not (model.can_generate() and all(each.can_generate() for each in classes))


def _is_in_a_head(model: Any, name: str) -> bool:
    """A base model has a pooler or a mask token only under the heads that need one."""
    is_outside = model.base_model is not model and not name.startswith(model.base_model_prefix + ".")
    return is_outside or not {"pooler", "mask_token"}.isdisjoint(name.split("."))


def _check_parts(name: str, shape: tuple[int, ...], bundle: Bundle) -> None:
    """Rules stack and join whatever they find, so a gap would move the parts that follow it."""
    numbered = [bundle.keys_of(pattern) for pattern in bundle.patterns if "*" in pattern]
    is_joined = any(isinstance(each, Concatenate) for each in getattr(bundle.converter, "operations", ()))
    for pattern in bundle.patterns if numbered or is_joined else ():
        if not bundle.keys_of(pattern):
            part = pattern.replace("\\", "").strip("^$.")
            raise ValueError(f"{name}: the checkpoint has no tensor for its part {part}")
    experts = shape[0] if len(shape) == 3 else 0
    for keys in numbered:
        matches = [match for key in keys if (match := _NUMBERED.fullmatch(key))]
        expected = range(max(experts, *map(len, numbered)))
        if matches and (gaps := set(expected) - {int(match[2]) for match in matches}):
            got = f", got {(len(keys), *shape[1:])}" if len(keys) < experts else ""
            raise ValueError(
                f"{matches[0][1]}{min(gaps)}{matches[0][3]}: the checkpoint has no such tensor; expected its "
                f"parts to give {name} the shape {shape}{got}"
            )
