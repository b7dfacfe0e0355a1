"""transformers' architectures at tiny sizes, built from their default configs with no knowledge of each."""

import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

TASKS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "classification": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "vision": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "multimodal": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "audio": modeling_auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES,
    "speech": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
}
MOST_PARAMETERS = 12_000_000
_VOCABULARY = 256
# By a pattern for the names of a config's fields: the largest value that they keep.
_LIMITS = {
    r"(.*_)?vocab_size(_per_layer_input)?": _VOCABULARY,
    r"(.*_)?(hidden_size|embed_dim|embedding_size|hidden_dim)|d_model|n_embd|dim|emb_dim|d_embed": 64,
    r"word_embed_proj_dim|lru_width|.*_lora_rank|hidden_size_per_layer_input|projection_dim": 64,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size)(_mlp)?|d_ff|dff|n_inner|d_inner|mlp_dim": 96,
    r"(.*_)?(attention|key_value|kv|key|value)_heads|(num|n)_heads?": 2,
    r"(.*_)?head_dim|d_kv|d_head|kv_channels|head_size": 32,
    r"qk_(rope|nope)_head_dim|rotary_dim": 16,
    r"(.*_)?(num|n)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|top_k_experts|moe_k": 2,
    r"n_groups?|topk_group|first_k_dense_replace|(num|n)_shared_experts": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"(mamba_)?(d_state|chunk_size)|(ssm_)?state_size": 16,
    r"mamba_(n|num)_heads": 4,
    r"mamba_d_head": 32,
    r"mamba_d_ssm": 128,
    r"image_size": 64,
    r"max_source_positions": 32,
    r"(.*_)?token_(id|index)": 2,
}
_DEPTH = re.compile(r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(encoder|decoder)_layers|depth")


def names():
    """Each class once, as "task/model type/class"."""
    found = {}
    for task, mapping in TASKS.items():
        for model_type, classes in mapping.items():
            first = classes if isinstance(classes, str) else classes[0]
            found.setdefault(first, f"{task}/{model_type}/{first}")
    return list(found.values())


def _shrunk(config, depth):
    """The fields that change."""
    fields, changes = config.to_dict(), {}
    depths = {value for name, value in fields.items() if _DEPTH.fullmatch(name) and type(value) is int}
    for name, value in fields.items():
        limits = [limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, name)]
        if isinstance(inner := vars(config).get(name), transformers.PreTrainedConfig):
            changes[name] = value | _shrunk(inner, depth)
        elif type(value) is int and (limits or _DEPTH.fullmatch(name)):
            changes[name] = min([value, *(limits or [depth])])
        elif isinstance(value, list) and len(value) in depths and len(value) > depth:
            changes[name] = value[: depth - 1] + value[-1:]
        elif name == "rope_parameters" and re.search("_vl|4v|_ocr|omni", fields["model_type"]) and value:
            changes[name] = value | {"mrope_section": [4, 6, 6], "partial_rotary_factor": 1.0}
        elif name == "per_layer_config":
            changes[name] = {}
        elif value is None and re.search("key_value_heads|^head_dim|experts|pad_token|decoder_start", name):
            changes[name] = min(limits, default=None)
    if "qk_rope_head_dim" in changes:
        changes |= {key: size for key, size in (("head_dim", 16), ("qk_head_dim", 32)) if key in fields}
    return changes


def _configs(model_type, cls):
    """Some want every field of a config, and others derive fields from the few that are given."""
    default = transformers.AutoConfig.for_model(model_type)
    if not isinstance(default, cls.config_class):
        default = cls.config_class()
    for depth in (2, 4):
        changes = _shrunk(default, depth)
        yield type(default), changes
        yield type(default), {name: each for name, each in changes.items() if not isinstance(each, list)}


def inputs(model):
    generator, config = torch.Generator().manual_seed(0), model.config
    takes, main = inspect.signature(model.forward).parameters, model.main_input_name
    tokens = torch.randint(3, 30, (2, 12), generator=generator)
    tokens[:, -1] = end if type(end := getattr(config, "eos_token_id", None)) is int else 2
    if main == "pixel_values":
        side = size if type(size := getattr(config, "image_size", None)) is int else 64
        shape = (2, getattr(config, "num_channels", 3), side, side)
    elif main == "input_features":
        shape = (2, config.num_mel_bins, 64) if hasattr(config, "num_mel_bins") else (2, 64, 160)
    else:
        shape = (2, 4000)
    given = {main: tokens if main == "input_ids" else torch.randn(shape, generator=generator).to(model.dtype)}
    if "decoder_input_ids" in takes:
        given["decoder_input_ids"] = tokens
    return given | ({"use_cache": False} if "use_cache" in takes else {})


@torch.no_grad()
def logits(model):
    torch.manual_seed(0)
    return model(**inputs(model)).logits.float()


@torch.no_grad()
def _draw(model):
    """So that every matrix matters to the logits, and that no two have the same largest value."""
    for name, weight in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        if isinstance(owner, torch.nn.Linear) or "experts" in name or type(owner).__name__ == "Conv1D":
            weight.normal_(std=0.03 + 0.06 * torch.rand(()).item())


def build(name):
    """In bfloat16 if it runs so. It raises if no config fits."""
    _, model_type, class_name = name.split("/")
    cls, errors = getattr(transformers, class_name), []
    for config_class, fields in _configs(model_type, cls):
        for dtype in (torch.bfloat16, torch.float32):
            try:
                with torch.device("meta"):
                    size = cls(config_class(**fields)).num_parameters()
                assert size <= MOST_PARAMETERS, f"{size} parameters"
                torch.manual_seed(0)
                model = cls._from_config(config_class(**fields), dtype=dtype).eval()
                _draw(model)
                assert logits(model).std() > 0, "its logits are NaN, or all alike"
            except Exception as error:
                errors.append(error)
            else:
                return model
    raise errors[0]
