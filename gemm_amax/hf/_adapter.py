"""An adapter's folder or repository, which names its base model.

transformers would add the adapter itself, but it rounds the factors to the model's dtype, and 5.17 leaves a
trained head random. So peft adds it.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import CONFIG_NAME, find_adapter_config_file

from gemm_amax._checkpoint.files import read_json

_IN_A_REPOSITORY = ("revision", "subfolder")
FILE_ARGUMENTS = (*_IN_A_REPOSITORY, "cache_dir", "force_download", "local_files_only", "proxies", "token")
# By `task_type`. The adapter brings the head of such a class, which its base model may lack.
_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}


def with_adapter(load: Callable[..., Any], name: str, auto_class: Any, kwargs: dict[str, Any]) -> Any:
    """What `load` gives for `name`. If that is only an adapter, a PeftModel around its base model."""
    where = {key: kwargs[key] for key in FILE_ARGUMENTS if key in kwargs}
    folder = Path(name, kwargs.get("subfolder") or "")  # 5.17 would look for a file above its subfolder
    file = (
        find_adapter_config_file(str(folder)) if folder.is_dir() else find_adapter_config_file(name, **where)
    )
    if file is None or (folder / CONFIG_NAME).exists():
        return load(name, auto_class, kwargs)
    from peft import PeftModel

    adapter = read_json(Path(file))
    if not (base := adapter.get("base_model_name_or_path")):
        raise ValueError(f"{file}: names no base model. Load that, and give it to PeftModel.from_pretrained")
    if auto_class is None and adapter.get("task_type") in _CLASSES:
        auto_class = getattr(transformers, _CLASSES[adapter["task_type"]])
    own = {key: kwargs.pop(key) for key in (*_IN_A_REPOSITORY, "adapter_name") if key in kwargs}
    if adapter.get("revision"):
        kwargs["revision"] = adapter["revision"]
    has_report = kwargs.get("output_loading_info")
    model, *report = load(base, auto_class, kwargs) if has_report else [load(base, auto_class, kwargs)]
    model = PeftModel.from_pretrained(model, name, **where | own)
    return (model, *report) if has_report else model
