"""What else a folder or a repository has, and what readers would make of it beside a new model."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from safetensors import safe_open

from gemm_amax._checkpoint.files import read_json
from gemm_amax.hf._staging import CONFIG

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_ADAPTER = "adapter_config.json"
_SHARD = re.compile(r"-\d+-of-\d+")
_WEIGHTS = re.compile(
    r"(?:model|pytorch_model)(?:\.(?P<of_file>.+?))??(?:\.safetensors)?(?:-\d+-of-\d+)?\.(?:safetensors|bin)"
    r"|(?:model\.safetensors|pytorch_model\.bin)\.index(?:\.(?P<of_index>.+))?\.json"
    # Mistral's copy of the weights, which vLLM prefers, and ModelOpt's description of them.
    r"|consolidated.*\.safetensors(?:\.index\.json)?|hf_quant_config\.json"
)


def _variants(names: Collection[str]) -> dict[str, str | None]:
    """The variant of each that belongs to a model's weights."""
    matches = filter(None, map(_WEIGHTS.fullmatch, names))
    return {each[0]: each["of_file"] or each["of_index"] for each in matches}


def obsolete(folder: Path, variant: str | None, quantization: Any) -> set[str]:
    """The files of the model that is replaced. It raises if one that must stay would be misread."""
    names = {file.name for file in folder.iterdir() if not file.is_dir()}
    _check_no_adapter(str(folder), names)
    variants = _variants(names)
    others = sorted(name for name, each in variants.items() if each != variant)
    if others and CONFIG in names and read_json(folder / CONFIG).get("quantization_config") != quantization:
        raise ValueError(
            f"{folder}: has {others[0]}, another variant, which would be misread with this model's "
            f"{CONFIG}; save to another folder"
        )
    own = variants.keys() - others
    return own | {shard for name in own if ".index." in name for shard in _shards(folder / name) & names}


def _shards(index: Path) -> set[str]:
    try:
        return {name for name in read_json(index)["weight_map"].values() if name != CONFIG}
    except (OSError, ValueError, KeyError, AttributeError, TypeError):  # a broken one is replaced too
        return set()


def _check_no_adapter(place: str, names: Collection[str]) -> None:
    if _ADAPTER in names:
        raise ValueError(
            f"{place}: has an {_ADAPTER}, and transformers would add that adapter to this model; save it "
            "elsewhere, or move the adapter"
        )


def index_if_needed(new: Path, folder: Path, staying: Collection[str]) -> None:
    """With no index, vLLM and `load_quantized` take every safetensors file for a part of the model."""
    files = {name: folder / name for name in staying} | {file.name: file for file in new.iterdir()}
    has_others = any(name.endswith(".safetensors") and name != _SINGLE for name in files)
    if _SINGLE in files and _INDEX not in files and has_others:
        with safe_open(files[_SINGLE], framework="pt") as file:
            weight_map = dict.fromkeys(file.keys(), _SINGLE)
        (new / _INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))


def check_repository(repo_id: str, present: Collection[str], arrivals: Collection[str]) -> None:
    """An upload deletes nothing, so an earlier model's files would stay. Shards need an index to be read."""
    _check_no_adapter(repo_id, present)
    uploaded = set(_variants(arrivals).values())
    for name, variant in _variants(present).items():
        if variant in uploaded and name not in arrivals and not _SHARD.search(name):
            raise ValueError(
                f"{repo_id}: has {name}, which readers would take in place of this model's files; delete "
                "the earlier model there, or push to another repository"
            )
