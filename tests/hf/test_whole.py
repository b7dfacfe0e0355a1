"""A load gives the model that was saved: its class, each of its tensors, and dense where that was asked."""

import json

import pytest
import torch

from gemm_amax.nn import quantize_model
from tests.support import foreign
from tests.support.foreign import reconfigure, rewrite, tiny, without
from tests.support.models import assert_same_state, layers, logits

transformers = pytest.importorskip("transformers")
from gemm_amax import hf  # noqa: E402

ENCODER = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = ENCODER | {"vocab_size": 64}
BOTH_SIDES = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 64))
}
SIZES = {
    "WhisperForConditionalGeneration": BOTH_SIDES | {"d_model": 64, "vocab_size": 64, "pad_token_id": 0},
    "T5ForConditionalGeneration": {"d_model": 64, "d_ff": 64, "num_layers": 1, "vocab_size": 64},
    "BertForMaskedLM": TEXT,
    "LlamaForSequenceClassification": TEXT,
    "LlamaModel": TEXT,
    "LlavaForConditionalGeneration": {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": ENCODER | {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 16},
    },
}
MXFP8 = {"quantization_config": hf.BlockScaledConfig("mxfp8")}


def build(name):
    cls = getattr(transformers, name)
    return cls(cls.config_class(**json.loads(json.dumps(SIZES[name])))).eval()


def save(model, folder):
    quantize_model(model, "mxfp8").save_pretrained(folder)
    return model


@pytest.mark.parametrize("name", SIZES)
def test_the_class_is_the_one_that_the_config_names(name, tmp_path):
    saved = save(build(name), tmp_path)
    model = hf.from_pretrained(tmp_path, trust_remote_code=False, code_revision="main")
    assert type(model) is type(saved)
    assert_same_state(model, saved)


@pytest.mark.parametrize("names", [None, ["LLaMAForCausalLM"], ["MistralForCausalLM"]])
def test_a_causal_model_may_have_no_name_or_anothers(names, tmp_path):
    saved = save(tiny("llama"), tmp_path)
    reconfigure(tmp_path, architectures=names)
    assert torch.equal(logits(hf.from_pretrained(tmp_path)), logits(saved))


@pytest.mark.parametrize("names", [None, ["WhisperForSinging"]])
def test_no_other_class_is_guessed(names, tmp_path):
    saved = save(build("WhisperForConditionalGeneration"), tmp_path)
    reconfigure(tmp_path, architectures=names)
    with pytest.raises(ValueError, match=r"^auto_class: expected one, since the architectures"):
        hf.from_pretrained(tmp_path)
    assert_same_state(hf.from_pretrained(tmp_path, auto_class=transformers.AutoModelForSpeechSeq2Seq), saved)
    with pytest.raises(ValueError, match=r"^auto_class: expected None or a class"):
        hf.from_pretrained(tmp_path, auto_class="AutoModel")


def test_a_class_in_the_folders_own_code(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    saved = save(build("BertForMaskedLM"), folder := tmp_path / "filler")
    (folder / "own.py").write_text(
        "import transformers\n"
        "class OwnConfig(transformers.BertConfig): model_type = 'own'\n"
        "class Filler(transformers.BertForMaskedLM): config_class = OwnConfig\n"
        "class Talker(transformers.BertLMHeadModel): config_class = OwnConfig\n"
    )
    classes = {"Config": "OwnConfig", "ModelForCausalLM": "Talker", "ModelForMaskedLM": "Filler"}
    auto_map = {f"Auto{auto}": f"own.{name}" for auto, name in classes.items()}
    reconfigure(folder, model_type="own", architectures=["Filler"], auto_map=auto_map)
    with pytest.raises(ValueError, match="trust_remote_code"):
        hf.from_pretrained(folder, trust_remote_code=False)
    model = hf.from_pretrained(folder, trust_remote_code=True)
    assert type(model).__name__ == "Filler"
    assert_same_state(model, saved)


@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize(
    ("model_type", "settings", "part", "message"),
    [
        ("llama", {"attention_bias": True}, "q_proj.bias", r"q_proj\.bias: the checkpoint has no"),
        ("llama", {"tie_word_embeddings": True}, "embed_tokens", r"embed_tokens\.weight: the checkpoint"),
        ("llama", {}, "lm_head", r"^lm_head\.weight: the checkpoint has no"),
        ("llama", {}, "model.norm", r"^model\.norm\.weight: the checkpoint has no"),
        ("deepseek_v3", {}, "correction_bias", "e_score_correction_bias: the checkpoint has no"),
        ("gpt_oss", {}, "sinks", "sinks: the checkpoint has no"),
        ("qwen3_moe", {}, r"\d\.up_proj", r"gate_up_proj: .* no tensor for its part .*\*\.up_proj\.weight"),
        ("qwen3_moe", {}, r"2\.up_proj", r"experts\.2\.up_proj\.weight: the checkpoint has no"),
        ("mixtral", {}, r"1\.w2", r"experts\.1\.w2\.weight: the checkpoint has no"),
    ],
)
def test_a_missing_tensor_is_named(model_type, settings, part, message, is_dense, tmp_path):
    model = tiny(model_type, **settings)
    (model if is_dense else quantize_model(model, "mxfp4")).save_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: without(tensors, part))
    with pytest.raises(ValueError, match=message):
        hf.from_pretrained(tmp_path, **(MXFP8 if is_dense else {}))


def test_a_gap_among_the_experts_is_named_though_their_count_is_right(tmp_path):
    quantize_model(tiny("qwen3_moe"), "mxfp4").save_pretrained(tmp_path)
    rewrite(tmp_path, lambda tensors: {name.replace("s.1.", "s.7."): each for name, each in tensors.items()})
    with pytest.raises(ValueError, match=r"experts\.1\.gate_proj\.weight: the checkpoint has no"):
        hf.from_pretrained(tmp_path)


def test_either_name_of_a_tied_weight_will_do(tmp_path):
    saved = save(tiny("llama", tie_word_embeddings=True), tmp_path)
    rewrite(tmp_path, lambda old: {name.replace("model.embed_tokens", "lm_head"): old[name] for name in old})
    assert torch.equal(logits(hf.from_pretrained(tmp_path)), logits(saved))


@pytest.mark.parametrize(
    ("name", "auto", "new"),
    [
        ("BertForMaskedLM", "AutoModelForSequenceClassification", {"bert.pooler.dense", "classifier"}),
        ("LlamaModel", "AutoModelForCausalLM", {"lm_head"}),
    ],
)
def test_another_task_gets_a_new_head_but_no_new_base(name, auto, new, tmp_path):
    save(build(name), tmp_path)
    auto_class = getattr(transformers, auto)
    _, report = hf.from_pretrained(tmp_path, auto_class=auto_class, output_loading_info=True)
    assert {key.rpartition(".")[0] for key in report["missing_keys"]} == new
    rewrite(tmp_path, lambda tensors: without(tensors, r"embeddings\.LayerNorm\.(weight|gamma)|^norm"))
    with pytest.raises(ValueError, match=r"orm\.weight: the checkpoint has no tensor"):
        hf.from_pretrained(tmp_path, auto_class=auto_class)


@pytest.mark.parametrize("k", [32, 0])
def test_a_header_does_not_decide_how_much_memory_is_taken(k, tmp_path):
    quantize_model(tiny("gpt_oss"), "mxfp4").save_pretrained(tmp_path)
    stem, shape = "model.layers.0.mlp.experts.down", [4, 2**40, k]
    text = json.dumps({"version": 1, "format": "mxfp4", "shape": shape})
    changes = {f"{stem}_format": torch.tensor(list(text.encode()), dtype=torch.uint8)}
    if not k:
        changes |= {
            stem + part: torch.empty(shape, dtype=torch.uint8) for part in ("_elements", "_block_scales")
        }
    rewrite(tmp_path, lambda tensors: tensors | changes)
    with pytest.raises(ValueError, match=rf"^{stem}.*: expected .*{2**40}"):
        hf.from_pretrained(tmp_path)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16])
def test_empty_tensors_under_the_dense_names_are_skipped(dtype, tmp_path):
    saved = quantize_model(tiny("gpt_oss"), "mxfp4")
    saved.save_pretrained(tmp_path)
    names = ("self_attn.q_proj.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj")
    guards = {f"model.layers.0.{name}": torch.empty(0, dtype=dtype) for name in names}
    rewrite(tmp_path, lambda tensors: tensors | guards)
    model, report = hf.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_same_state(model, saved)


def test_a_config_that_is_passed_in_counts_too(tmp_path):
    save(tiny("llama"), tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    config.quantization_config = {"quant_method": "auto-round", "rotation_config": {"block_size": 32}}
    with pytest.raises(ValueError, match="its rotation_config rotates"):
        hf.from_pretrained(tmp_path, config=config)


def test_a_pickled_checkpoint_keeps_its_scales(tmp_path):
    foreign.write_block_fp8(tiny("llama"), tmp_path, "ue8m0")
    expected = hf.from_pretrained(tmp_path)
    reconfigure(tmp_path, quantization_config={"quant_method": "modelopt", "weight_block_size": [64, 64]})
    torch.save(foreign.stored(tmp_path), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    assert_same_state(hf.from_pretrained(tmp_path), expected)
    assert_same_state(transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **MXFP8), expected)


def quantized_with(patterns, folder, **options):
    config = hf.BlockScaledConfig("mxfp8", modules_to_not_convert=patterns, **options)
    return set(layers(hf.from_pretrained(folder, quantization_config=config)))


@pytest.mark.parametrize(
    ("model", "pattern", "kept"),
    [
        ("llava", "vision_tower", "model.vision_tower."),
        ("llava", "model.vision_tower", "model.vision_tower."),
        ("llava", "language_model.model.layers.0.mlp", "model.language_model.layers.0.mlp."),
        ("llava", r"multi_modal_projector\.linear_\d", "model.multi_modal_projector."),
        ("llama", "mlp", ".mlp."),
        ("llama", "o_proj", ".o_proj"),
        ("mixtral", "model.layers.0.block_sparse_moe", ".experts"),
        ("mixtral", "w2", ".experts"),
    ],
)
def test_modules_stay_dense_by_the_models_names_or_the_files(model, pattern, kept, tmp_path):
    (build("LlavaForConditionalGeneration") if model == "llava" else tiny(model)).save_pretrained(tmp_path)
    every = quantized_with(None, tmp_path)
    assert every > quantized_with([pattern], tmp_path) == {name for name in every if kept not in name}


@pytest.mark.parametrize(
    ("pattern", "hint"),
    [
        ("dwon_proj", "; did you mean 'down_proj'"),
        ("re:.*mlp.*", "; .* without 're:'"),
        ("model.layers.7", ""),
    ],
)
def test_a_name_that_matches_nothing_is_an_error(pattern, hint, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"^modules_to_not_convert: '.*' matches no module .* files{hint}"):
        quantized_with(["o_proj", pattern], tmp_path)


def test_names_of_what_stays_dense_anyway_are_no_error(tmp_path):
    build("LlamaForSequenceClassification").save_pretrained(tmp_path)
    assert quantized_with(["lm_head", "embed_tokens", "norm"], tmp_path) == quantized_with(None, tmp_path)
    with pytest.raises(ValueError, match="'lm_head' matches no module"):
        quantized_with(["lm_head"], tmp_path, quantize_head=True)
