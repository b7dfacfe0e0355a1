"""Whole checkpoints of tiny models, as other libraries write them, with those libraries' dequantization.

    weights = write_modelopt(tiny("qwen3_moe"), folder, "NVFP4_DEFAULT_CFG", attention="FP8_DEFAULT_CFG")
    oracle = dense_model(folder, weights)

Each writer leaves its model alone, and fills `folder` with config.json and safetensors. It returns the
quantized weights alone, dequantized, in float32, with the names and the orientation that a dense checkpoint
has: gpt-oss's and Llama 4's experts are (E, K, N). The libraries are imported inside the functions, so that
a machine without them can collect the tests.
"""

import copy
import json
import re
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from tests.support import quantized

ONE_FILE = "1GB"
_SIZES = {
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ROUTED = {"num_local_experts": 4, "num_experts_per_tok": 2}
_EXTRA_SIZES = {
    "llama": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 192},
    "mixtral": _ROUTED,
    "gpt_oss": _ROUTED,
    "gpt2": {"tie_word_embeddings": False},
    "deepseek_v3": {"num_hidden_layers": 2, "first_k_dense_replace": 1, "moe_intermediate_size": 64}
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "head_dim": 32}
    | {
        "q_lora_rank": 64,
        "kv_lora_rank": 64,
        "qk_rope_head_dim": 32,
        "qk_nope_head_dim": 32,
        "v_head_dim": 64,
    },
    "llama4_text": _ROUTED | {"intermediate_size_mlp": 192},
    "gemma4_text": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
    | {"moe_intermediate_size": 64, "vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 32},
}
_SCALE = re.compile(r"_(scale|scale_2|scale_inv)$|\.[kv]_bias$")


def tiny(model_type, **settings):
    """A bfloat16 model, the same each time. Its rows, columns and experts differ in size, as if trained."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **_SIZES | _EXTRA_SIZES.get(model_type, {}) | settings)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False).eval()
    model.config.architectures = [type(model).__name__]
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.normal_(std=0.05)
        elif weight.dim() >= 2:
            *experts, rows, columns = weight.shape
            levels = torch.randn(*experts, 1, 1) + torch.randn(rows, 1) + torch.randn(columns)
            weight.copy_(0.05 * torch.randn(weight.shape) * (levels / 4).exp2())
    return model


def stored(folder):
    """Every tensor of a checkpoint."""
    files = sorted(Path(folder).glob("*.safetensors"))
    return {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}


def rewrite(folder, change):
    """Of a checkpoint in one file. `change` takes its tensors and returns the new ones."""
    save_file(change(stored(folder)), Path(folder, "model.safetensors"), {"format": "pt"})


def without(tensors, pattern):
    kept = {name: tensor for name, tensor in tensors.items() if not re.search(pattern, name)}
    assert len(kept) < len(tensors)
    return kept


def reconfigure(folder, **changes):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def dense_model(folder, weights, dtype=torch.float32):
    """A plain transformers model with a writer's `weights`, and the other tensors of its `folder`."""
    from transformers import AutoModelForCausalLM

    others = {
        name: tensor
        for name, tensor in stored(folder).items()
        if tensor.itemsize > 1 and not _SCALE.search(name)
    }
    config = json.loads(Path(folder, "config.json").read_text())
    del config["quantization_config"]
    with tempfile.TemporaryDirectory() as dense:
        Path(dense, "config.json").write_text(json.dumps(config))
        tensors = {name: tensor.to(dtype).contiguous() for name, tensor in (others | weights).items()}
        save_file(tensors, Path(dense, "model.safetensors"))
        model, report = AutoModelForCausalLM.from_pretrained(dense, dtype=dtype, output_loading_info=True)
        assert not any(report.values()), report
        return copy.deepcopy(model).requires_grad_(False)  # which no longer maps the file


def export_modelopt(model, folder, recipe, *, attention=None, kv_cache=None, max_shard_size=ONE_FILE):
    """`recipe`, and those for the attention's projections and the KV cache, are names in ModelOpt's `mtq`.

    Mixtral's and Qwen's experts are saved one by one, and gpt-oss's and Llama 4's fused. It returns nothing.
    """
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    config, model = copy.deepcopy(getattr(mtq, recipe)), copy.deepcopy(model)
    for rule in copy.deepcopy(getattr(mtq, attention)["quant_cfg"]) if attention else ():
        if rule["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
            config["quant_cfg"].append(rule | {"quantizer_name": "*self_attn" + rule["quantizer_name"]})
    config["quant_cfg"] += copy.deepcopy(getattr(mtq, kv_cache)["quant_cfg"]) if kv_cache else []
    mtq.quantize(model, config, lambda model: model(torch.arange(model.config.vocab_size)[None]))
    export_hf_checkpoint(model, export_dir=folder, max_shard_size=max_shard_size)


def write_modelopt(model, folder, recipe, **options):
    """`export_modelopt`, for the recipes that we read. The result is from ModelOpt's tensor classes.

    For NVFP4 they round twice in float32, so it may differ from ours by 3 × 2^-24. The others are exact.
    """
    export_modelopt(model, folder, recipe, **options)
    tensors, weights = stored(folder), {}
    for name in (name for name in tensors if name.endswith("weight_scale")):
        key = name.removesuffix("_scale" if name.endswith(".weight_scale") else "_weight_scale")
        weights[key] = _modelopt_dequantize(tensors[key], tensors[name], tensors.get(name + "_2"))
    return weights


def _modelopt_dequantize(elements, scales, whole):
    from modelopt.torch.quantization import qtensor

    if elements.dim() == 3 and scales.dtype == torch.float8_e4m3fn:  # packed along its middle dimension
        pairs = zip(elements.mT.contiguous(), scales.mT.contiguous(), strict=True)
        return torch.stack([_modelopt_dequantize(*pair, whole) for pair in pairs]).mT
    shape = torch.Size(
        (*elements.shape[:-1], elements.shape[-1] * (2 if elements.dtype == torch.uint8 else 1))
    )
    if scales.dtype == torch.float8_e4m3fn:
        kind, options = qtensor.NVFP4QTensor, {"double_scale": whole, "block_sizes": {-1: 16}}
    elif scales.dtype == elements.dtype == torch.uint8:
        kind, options, scales = qtensor.MXFP4QTensor, {"block_sizes": {-1: 32}}, scales.reshape(-1, 1)
    elif scales.dtype == torch.uint8:
        kind, options = qtensor.MXFP8QTensor, {}
    elif scales.dim() == 4:
        kind, options, scales = qtensor.FP8QTensor, {"block_sizes": {-1: 128, -2: 128}}, scales[:, 0, :, 0]
    else:
        kind, options, scales = qtensor.FP8QTensor, {}, scales.reshape(-1, *[1] * (elements.dim() - 1))
    return kind(shape, torch.float32, elements).dequantize(scale=scales, **options)


def write_compressed_tensors(model, folder, scheme, *, attention=None, max_shard_size=ONE_FILE):
    """`scheme`, and the one for the attention's projections, are presets such as "NVFP4" or "FP8_DYNAMIC".

    The library quantizes only Linear layers, so it gets one for each matrix that transformers saves. Those
    include Mixtral's and Qwen's experts, but not gpt-oss's or Llama 4's, which stay dense. The result is from
    its own decompression, which rounds to bfloat16: exact for MX formats, and within 2^-8 for the others.
    """
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from huggingface_hub import save_torch_state_dict

    layers = _as_linear_layers(_save_config(model, folder))
    groups = {scheme: ["Linear"]}
    if attention:
        groups = {attention: [r"re:.*self_attn\.\w+_proj$"], scheme: [r"re:.*(mlp|experts|feed_forward)\..*"]}
    ignore = ["lm_head", r"re:.*\.(gate|router)$"]
    apply_quantization_config(layers, QuantizationConfig(config_groups=groups, ignore=ignore))
    chosen = {name: layer for name, layer in layers.named_modules() if hasattr(layer, "weight_scale")}
    for layer in chosen.values():
        _calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(layers)
    compressor.compress_model(layers)
    tensors = {name: tensor.clone() for name, tensor in layers.state_dict().items()}  # some are views
    save_torch_state_dict(tensors, folder, max_shard_size=max_shard_size)
    compressor.update_config(folder)
    compressor.decompress_model(layers)
    return {f"{name}.weight": layer.weight.detach().float() for name, layer in chosen.items()}


def _save_config(model, folder, quantization_config=None):
    """Returns the tensors that would be saved with it."""
    with tempfile.TemporaryDirectory() as dense:
        model.save_pretrained(dense)
        Path(folder).mkdir(parents=True, exist_ok=True)
        config = json.loads(Path(dense, "config.json").read_text())
        config["quantization_config"] = quantization_config
        Path(folder, "config.json").write_text(json.dumps(config))
        return stored(dense)


def _as_linear_layers(tensors):
    """A tree of modules that has these tensors as its state."""
    root = torch.nn.Module()
    for name, tensor in sorted(tensors.items(), reverse=True):  # a weight before its bias
        *path, leaf, attribute = name.split(".")
        parent = root
        for step in path:
            if not hasattr(parent, step):
                parent.add_module(step, torch.nn.Module())
            parent = getattr(parent, step)
        if attribute == "weight" and tensor.dim() == 2 and "embed" not in leaf:
            parent.add_module(leaf, torch.nn.Linear(*tensor.mT.shape, bias=False))
        elif not hasattr(parent, leaf):
            parent.add_module(leaf, torch.nn.Module())
        setattr(getattr(parent, leaf), attribute, torch.nn.Parameter(tensor, requires_grad=False))
    return root


def _calibrate(layer):
    """compressed-tensors leaves this to its callers."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    arguments, whole = layer.quantization_scheme.weights, None
    if hasattr(layer, "weight_global_scale"):
        whole = layer.weight_global_scale.data = generate_gparam(*layer.weight.aminmax())
    for name in ("input_scale", "input_global_scale"):
        if hasattr(layer, name):
            getattr(layer, name).data.fill_(1)
    n, k = layer.weight.shape
    block = arguments.block_structure or (
        n if arguments.strategy == "tensor" else 1,
        arguments.group_size or k,
    )
    amax = torch.nn.functional.max_pool2d(layer.weight.abs()[None], block, ceil_mode=True)[0]
    scales, _ = calculate_qparams(-amax, amax, arguments, whole)
    layer.weight_scale.data = scales.to(layer.weight_scale.dtype).reshape(layer.weight_scale.shape)


def write_block_fp8(model, folder, scale_fmt="float", *, block=(64, 64), max_shard_size=ONE_FILE):
    """Block FP8 as DeepSeek and Qwen publish it: every matrix, of each expert too, has a `weight_scale_inv`.

    That is float32, or E8M0 if `scale_fmt` is "ue8m0". `block` must divide every weight. transformers'
    operations quantize and dequantize, and the result is exact.
    """
    from huggingface_hub import save_torch_state_dict
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    tensors = _save_config(model, folder, config.to_dict())
    chosen = {name: tensor for name, tensor in tensors.items() if re.search(r"(_proj|\.w\d)\.weight$", name)}
    tensors |= Fp8Quantize(SimpleNamespace(quantization_config=config)).convert(chosen)
    save_torch_state_dict(tensors, folder, max_shard_size=max_shard_size)
    return {key: _fp8_dequantize(tensors[key], tensors[key + "_scale_inv"]) for key in chosen}


def write_transformers_fp8(model, folder, scale_fmt="float", *, block=(64, 64), fused=False):
    """Block FP8 from transformers' `from_pretrained` and `save_pretrained`, which cannot do it for gpt-oss.

    The experts' scales are saved fused. Their elements are saved one by one, unless `fused` or in Llama 4.
    Either way the result has them fused, as `experts.gate_up_proj` and `experts.down_proj`. It is exact.
    transformers 5.17 saves the scales as it does the elements, and the result then has the file's names.
    """
    from transformers import AutoModelForCausalLM, FineGrainedFP8Config
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    # It asks for a GPU, which only its products need.
    with (
        mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"),
        tempfile.TemporaryDirectory() as dense,
    ):
        model.save_pretrained(dense)
        narrow = AutoModelForCausalLM.from_pretrained(dense, quantization_config=config)
        narrow.save_pretrained(folder, save_original_format=not fused)
    tensors, state = stored(folder), narrow.state_dict()
    keys = [name.removesuffix("_scale_inv") for name in tensors if name.endswith("_scale_inv")]
    elements = {key: state.get(key.replace("block_sparse_moe", "mlp"), tensors.get(key)) for key in keys}
    scales = {key: tensors[key + "_scale_inv"] for key in keys}
    for key in (key for key in keys if scales[key].dim() < 2):  # 5.17 squeezes them
        scales[key] = scales[key].view(len(elements[key]) // block[0], -1)
    return {key: _fp8_dequantize(elements[key], scales[key]) for key in keys}


def _fp8_dequantize(elements, scales):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(None)._dequantize_one(elements, scales, torch.float32)


def write_gpt_oss(model, folder, *, max_shard_size=ONE_FILE):
    """A gpt-oss model with MXFP4 experts, in `*_blocks` and `*_scales`.

    transformers' writer needs Triton kernels from the Hub, so the bytes are our oracle's. The config and the
    result are transformers' own, and the result is exact.
    """
    from huggingface_hub import save_torch_state_dict
    from transformers import Mxfp4Config
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    dense = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    tensors, weights = _save_config(model, folder, Mxfp4Config(modules_to_not_convert=dense).to_dict()), {}
    for key in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        plain = quantized.quantize(tensors.pop(key).mT, "mxfp4")
        blocks = plain.data.unflatten(-1, (-1, 16))
        tensors |= {key + "_blocks": blocks, key + "_scales": plain.scales}
        weights[key] = convert_moe_packed_tensors(blocks, plain.scales, dtype=torch.float32)
    save_torch_state_dict(tensors, folder, max_shard_size=max_shard_size)
    return weights
