"""A quantized model's `save_pretrained`.

transformers' own tells a quantizer neither the folder nor the `state_dict`, and writes over the old files one
by one. So it runs on a shallow copy that has the state ready, and writes into a folder of its own.
"""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.errors import RevisionNotFoundError
from transformers import PreTrainedModel

from api_base import checks
from gemm_amax.hf import _folder, _methods, _save, _staging

_PREPARED = "_gemm_amax_prepared"
_UPLOAD, _BARRIER = "_upload_modified_files", "barrier_after_gathered_checkpoint_save"


def _saves_an_adapter(model: Any) -> bool:
    return getattr(model, "_hf_peft_config_loaded", False)


def prepared_for(model: Any) -> tuple[Any, dict[str, str]]:
    """The state and the metadata, when transformers asks for them."""
    state, metadata = vars(model).pop(_PREPARED, (None, None))
    if metadata is None and not _saves_an_adapter(model):
        name = type(model).__name__
        raise ValueError(
            f"{name}.save_pretrained: block-scaled layers are saved only by model.save_pretrained(…), and "
            "only while the model has no adapter"
        )
    return state, metadata or {}


def _by_name(model: Any, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any:
    named = inspect.signature(PreTrainedModel.save_pretrained).bind(model, *arguments, **keywords).arguments
    del named["self"]
    others = named.pop("kwargs", {})
    return named | others


def save_pretrained(model: Any, *arguments: Any, **keywords: Any) -> None:
    if getattr(model, "hf_quantizer", None) is None:  # it was made dense again
        return type(model).save_pretrained(model, *arguments, **keywords)
    options = _by_name(model, arguments, keywords)
    checks.require(
        not options.get("distributed_checkpoint"),
        "distributed_checkpoint",
        "False, as no reader would find block-scaled weights in those files",
        True,
    )
    folder, given = Path(options.pop("save_directory")), options.pop("state_dict", None)
    if folder.is_file():
        raise NotADirectoryError(f"{folder}: expected a folder, got a file")
    if not _saves_an_adapter(model):
        _save.take_own_config(model)
    twin = _methods.shallow_copy(type(model), vars(model))
    if _saves_an_adapter(model):
        vars(twin)[_PREPARED] = given, None
        return twin.save_pretrained(os.fspath(folder), **options)
    vars(twin)[_PREPARED] = _save.prepare(twin, given)
    if not model.should_save_on_this_rank(options.get("is_main_process", True)):
        return twin.save_pretrained(os.fspath(folder), **options)
    _replace(model, twin, folder, options)


def _replace(model: Any, twin: Any, folder: Path, options: dict[str, Any]) -> None:
    """The upload, and the barrier at which other ranks wait, are put off until the files are in place."""
    uploads: list[tuple[str, dict[str, Any]]] = []
    barriers: list[Any] = []
    vars(twin)[_UPLOAD] = lambda _, repo_id, __, **keywords: uploads.append((repo_id, keywords))
    vars(twin)[_BARRIER] = barriers.append
    if options.get("push_to_hub"):
        options.setdefault("repo_id", folder.absolute().name)
    with _staging.staged(folder) as new:
        quantization = getattr(twin.config, "quantization_config", None)
        obsolete = _folder.obsolete(folder, options.get("variant"), quantization)
        twin.save_pretrained(os.fspath(new), **options)
        staying = set(os.listdir(folder)) - obsolete - set(os.listdir(new))
        _folder.index_if_needed(new, folder, staying)
        _staging.commit(folder, obsolete)
    for repo_id, keywords in uploads:
        upload(model, os.fspath(folder), repo_id, dict.fromkeys(staying, float("inf")), **keywords)
    for distributed_config in barriers:
        getattr(model, _BARRIER)(distributed_config)


def upload(model: Any, folder: str, repo_id: str, files_timestamps: dict[str, float], **keywords: Any) -> Any:
    """Both `push_to_hub` and `save_pretrained(push_to_hub=True)` end here."""
    arrivals = set(os.listdir(folder)) - files_timestamps.keys()
    if _staging.CONFIG in arrivals:
        api = HfApi(token=keywords.get("token"))
        try:
            present = api.list_repo_files(repo_id, revision=keywords.get("revision"))
        except RevisionNotFoundError:  # the branch will be made from the main one
            present = api.list_repo_files(repo_id)
        _folder.check_repository(repo_id, present, arrivals)
    return getattr(type(model), _UPLOAD)(model, folder, repo_id, files_timestamps, **keywords)


METHODS = {"save_pretrained": save_pretrained, _UPLOAD: upload}
