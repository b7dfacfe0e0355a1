"""`python -m gemm_amax quantize`."""

import json
import random
import re

import pytest
import torch

from gemm_amax.__main__ import main
from gemm_amax._calibrate import text
from gemm_amax.nn import compare_models, quantize_model
from tests.support.foreign import tiny
from tests.support.models import assert_same_state, error, layers, logits, weights

transformers = pytest.importorskip("transformers")
from gemm_amax import hf  # noqa: E402

WORDS = [f"wörd{index}" for index in range(3, 19)]
TEXT = " ".join(random.Random(0).choices(WORDS, k=2700))


@pytest.fixture(scope="module")
def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    vocabulary = {word: index for index, word in enumerate(["<unk>", "<s>", "</s>", *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", unk_token="<unk>")


@pytest.fixture(autouse=True)
def files(tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny("llama", num_hidden_layers=2, max_position_embeddings=101).save_pretrained("dense")
    tokenizer.save_pretrained("dense")
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")


def run(*arguments):
    main(["quantize", "dense", "out", *arguments])


def test_the_folder_opens_everywhere_and_the_table_is_its_own(tokenizer, capsys):
    run("--calibration", "text.txt", "--bits", "6")
    model, dense = hf.from_pretrained("out"), transformers.AutoModelForCausalLM.from_pretrained("dense")
    assert {each.format for each in weights(model)} == {"nvfp4", "mxfp8"}
    assert error(logits(transformers.AutoModelForCausalLM.from_pretrained("out")), logits(model)) < 2.0**-6
    tokens = transformers.AutoTokenizer.from_pretrained("out")(TEXT, return_tensors="pt").input_ids[0]
    unseen = torch.cat([torch.ones(3, 1, dtype=torch.int64), tokens[-300:].view(3, 100)], 1)
    found, printed = compare_models(dense, model, unseen), capsys.readouterr().out
    assert "calibrated on 2,424 tokens" in printed
    bits, _, kl, perplexity = map(float, re.search(r"nvfp4 \+ mxfp8(.*)", printed)[1].split()[:4])
    assert 5 < bits <= 6
    assert (kl, perplexity) == (pytest.approx(found.kl, abs=1e-4), pytest.approx(found.perplexity, rel=2e-3))
    assert (
        found.kl
        < compare_models(dense, quantize_model(tiny("llama", num_hidden_layers=2), "nvfp4"), unseen).kl / 3
    )


def test_with_no_text_it_searches_for_scales(tmp_path, capsys):
    (tmp_path / "out").mkdir()
    run("--format", "mxfp4")
    model = hf.from_pretrained("out")
    assert len(layers(model)) == 14
    assert_same_state(model, quantize_model(tiny("llama", num_hidden_layers=2), "mxfp4", rounding="mse"))
    assert "give --score" in capsys.readouterr().out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_json_lines_are_read_as_their_text(encoding, tokenizer, tmp_path):
    records = [json.dumps({"id": 1, "text": word + "\u2028"}, ensure_ascii=False) for word in TEXT.split()]
    (lines := tmp_path / "text.jsonl").write_bytes("\r\n".join([*records, "", ""]).encode(encoding))
    plain = tmp_path / "text.txt"
    torch.testing.assert_close(
        text.windows(tokenizer, lines, None, 64), text.windows(tokenizer, plain, None, 64)
    )


def test_the_calibrations_own_text_is_never_scored(tokenizer, tmp_path):
    plain = tmp_path / "text.txt"
    torch.testing.assert_close(
        text.windows(tokenizer, plain, plain, 64), text.windows(tokenizer, plain, None, 64)
    )


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr("gemm_amax.hf._command._quantized", lambda *_: pytest.fail("the work has started"))


@pytest.mark.parametrize("flag", ["--calibration", "--score"])
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "too little text.*got 0"),
        ("a.txt", TEXT[:500].encode(), "too little text"),
        ("a.txt", TEXT.encode("utf-16"), "expected UTF-8"),
        ("a.txt", (300 * "word ").encode("utf-16-le"), "expected UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"content": "b"}', 'line 2: expected.*"text"'),
        ("a.jsonl", b'{"text": null}', "line 1"),
        ("a.json", b'[\n{"text": "a"}]', "line 1"),
        ("a.txt", None, "No such file"),
    ],
    ids=["empty", "short", "UTF-16", "UTF-16 with no mark", "other field", "null", "array", "missing"],
)
@pytest.mark.usefixtures("no_work")
def test_bad_text_is_refused_before_the_work(flag, name, content, message, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run(flag, name)
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("no_work")
def test_a_folder_in_use_and_other_mistakes_are_refused_before_the_work(tmp_path):
    quantize_model(tiny("llama"), "mxfp4").save_pretrained("quantized")
    for architecture in ("llama", "gpt2", "qwen3_moe"):
        tiny(architecture).save_pretrained(architecture)
    before = sorted(tmp_path.rglob("*"))
    for arguments, message in (
        ("dense dense", "dense: is in use"),
        ("dense text.txt", "is in use.*a file"),
        ("quantized out", "is quantized already"),
        ("llama out", "tokenizer"),
        ("gpt2 out", "has no tokenizer's files"),
        ("qwen3_moe out", "has no tokenizer's files"),
        ("./nothing/at/all out", "expected a model's folder"),
        ("dense out --calibration text.txt --bits 4", "bits: expected at least"),
        ("dense out --bits 5", "2"),
    ):
        with pytest.raises(SystemExit, match=message):
            main(["quantize", *arguments.split()])
    assert sorted(tmp_path.rglob("*")) == before


def test_an_interruption_leaves_nothing(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("gemm_amax.hf._save.prepare", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run()
    assert not (tmp_path / "out").exists()
