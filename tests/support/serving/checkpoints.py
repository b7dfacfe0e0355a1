"""Tiny checkpoints in each convention that the plugin serves. `write(name, folder)` makes one."""

import json
import tempfile
from pathlib import Path

import torch

from gemm_amax.nn import quantize_model
from tests.support.foreign import (
    export_modelopt,
    reconfigure,
    tiny,
    write_block_fp8,
    write_compressed_tensors,
    write_gpt_oss,
)

_ROUTER = "model.layers.0.mlp.gate"
_BIASES = {"attention_bias": True, "mlp_bias": True}
# Two ranks have two blocks and a half each, so their shares are uneven.
_GPT_OSS = {"intermediate_size": 160}
# Two ranks have a block each of K, and half a block each of the rows of k and v.
_SQUARES = {"num_attention_heads": 4, "intermediate_size": 256, "moe_intermediate_size": 256}


def _saved(model, folder, format):
    quantize_model(model, format, quantize_head="lm_head" in format).save_pretrained(folder)


def _saved_again(model, folder, scheme):
    """Its joined projections differ in their global scales, so it is saved in our own format."""
    from gemm_amax import hf

    with tempfile.TemporaryDirectory() as theirs:
        write_compressed_tensors(model, theirs, scheme)
        hf.from_pretrained(theirs).save_pretrained(folder)


def _fp8_by_tensor(model, folder):
    """As AutoFP8 wrote it, with ModelOpt's tensors under another config."""
    export_modelopt(model, folder, "FP8_DEFAULT_CFG")
    (folder / "hf_quant_config.json").unlink()
    section = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head", _ROUTER]}
    reconfigure(folder, quantization_config=section)


def _fp8_by_block(model, folder):
    write_block_fp8(model, folder, block=(128, 128))
    section = json.loads((folder / "config.json").read_text())["quantization_config"]
    reconfigure(folder, quantization_config=section | {"modules_to_not_convert": ["lm_head", _ROUTER]})


def _dense(model, folder):
    """With a tokenizer, whose words are the tokens' numbers."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({str(each): each for each in range(model.config.vocab_size)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    model.save_pretrained(folder)


def _by_the_command(model, folder):
    """Calibrated, in mixed formats."""
    from gemm_amax.__main__ import main

    with tempfile.TemporaryDirectory() as dense:
        _dense(model, dense)
        tokens = torch.randint(model.config.vocab_size, (2400,), generator=torch.Generator().manual_seed(0))
        (text := Path(dense, "text.txt")).write_text(" ".join(map(str, tokens.tolist())))
        main(["quantize", dense, str(folder), "--calibration", str(text), "--bits", "6"])


# The architecture, what differs in its config, the writer, and the writer's arguments.
CHECKPOINTS = {
    "dense llama": ("llama", _BIASES | {"tie_word_embeddings": True}, _dense),
    "dense experts": ("qwen3_moe", {}, _dense),
    "compressed nvfp4": ("llama", _BIASES, write_compressed_tensors, "NVFP4"),
    "compressed nvfp4 experts": (
        "qwen3_moe",
        {},
        write_compressed_tensors,
        "NVFP4",
        {"attention": "FP8_DYNAMIC"},
    ),
    "compressed mxfp4 experts": ("mixtral", {}, write_compressed_tensors, "MXFP4", {"attention": "MXFP8"}),
    "compressed fp8 experts": (
        "qwen3_moe",
        {},
        write_compressed_tensors,
        "FP8_DYNAMIC",
        {"attention": "FP8"},
    ),
    "compressed phi3": ("phi3", {}, write_compressed_tensors, "NVFP4"),
    "compressed deepseek": (
        "deepseek_v3",
        {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
        write_compressed_tensors,
        "NVFP4",
    ),
    "modelopt nvfp4": ("llama", {}, export_modelopt, "NVFP4_DEFAULT_CFG"),
    "modelopt mxfp8 experts": ("qwen3_moe", {}, export_modelopt, "MXFP8_DEFAULT_CFG"),
    "modelopt fp8 by row": ("llama", {}, export_modelopt, "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "modelopt mixed experts": (
        "qwen3_moe",
        {},
        export_modelopt,
        "NVFP4_DEFAULT_CFG",
        {"attention": "FP8_DEFAULT_CFG"},
    ),
    "fp8 experts": ("qwen3_moe", {}, _fp8_by_tensor),
    "fp8 block experts": ("qwen3_moe", _SQUARES, _fp8_by_block),
    "compressed fp8 block": ("llama", _SQUARES, write_compressed_tensors, "FP8_BLOCK"),
    "modelopt fp8 block": ("llama", _SQUARES, export_modelopt, "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    "own fp8 block": ("gpt_oss", _GPT_OSS | {"num_attention_heads": 4}, _saved, "fp8_block"),
    "gpt-oss": ("gpt_oss", _GPT_OSS, write_gpt_oss),
    "saved nvfp4": ("llama", {}, _saved, "nvfp4"),
    "saved mixed experts": (
        "qwen3_moe",
        {},
        _saved,
        {"lm_head": "mxfp8", ".*self_attn": "mxfp4", "experts": "nvfp4"},
    ),
    "the command's": ("qwen3_moe", {"max_position_embeddings": 128}, _by_the_command),
    "own gpt-oss": ("gpt_oss", _GPT_OSS, _saved, "nvfp4"),
    "own e5m2": ("llama", _BIASES, _saved, "mxfp8_e5m2"),
    "own experts": ("mixtral", {}, _saved_again, "NVFP4A16"),
}


def write(name, folder, seed=None):
    """With a `seed`, it has other weights."""
    architecture, settings, writer, *arguments = CHECKPOINTS[name]
    model = tiny(architecture, **settings)
    if seed is not None:
        torch.manual_seed(seed)
        for weight in model.parameters():
            weight.mul_(1 + torch.randn_like(weight) / 2)
    scheme, keywords = arguments[:1], arguments[1] if arguments[1:] else {}
    writer(model, folder, *scheme, **keywords)
    return folder
