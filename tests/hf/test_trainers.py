"""transformers' Trainer and TRL's SFTTrainer on a quantized mixture, in one process and on two ranks."""

import contextlib
import itertools
import os
import runpy
import string
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard

from gemm_amax.nn import dequantize_model, quantize_model
from tests.support.calls import ROOT
from tests.support.foreign import tiny
from tests.support.models import SAME_WEIGHTS, error, logits, trainable, weights
from tests.support.ranks import RANKS, on_two_ranks

peft = pytest.importorskip("peft")
import transformers  # noqa: E402

from gemm_amax import hf  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing")
MIXTURES, TRAINERS = ("qwen3_moe", "gpt_oss", "deepseek_v3"), ("transformers", "trl")
QUICK = {("transformers", "qwen3_moe"), ("trl", "gpt_oss")}
ROWS = torch.randint(3, 64, (4, 9), generator=torch.Generator().manual_seed(2)).tolist()
SETTINGS = {"max_steps": 4, "save_steps": 2, "gradient_checkpointing": True, "bf16": False, "use_cpu": True}
# With this epsilon, Adam does not blow up the rounding errors of small gradients.
SETTINGS |= {"learning_rate": 0.02, "adam_epsilon": 0.01, "report_to": [], "disable_tqdm": True}
FSDP = {"fsdp": True, "fsdp_config": {"version": 2}}


def save_bases(folder, architectures=MIXTURES):
    for each in architectures:
        # With every expert chosen, no rounding can change a token's route.
        dense = tiny(each, num_experts_per_tok=4, router_aux_loss_coef=0.0).float()
        quantize_model(dense, "nvfp4").save_pretrained(folder / each)


def tokenizer():
    """A token for each character."""
    import tokenizers

    vocabulary = {each: number for number, each in enumerate("#<>" + string.ascii_letters + " .")}
    characters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="#"))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=characters, pad_token="#", bos_token="<", eos_token=">"
    )


def sft_trainer(model, lora, output, settings):
    import datasets
    import trl

    with mock.patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True):
        return trl.SFTTrainer(
            model,
            trl.SFTConfig(output, **settings),
            train_dataset=datasets.Dataset.from_dict({"input_ids": ROWS}),
            processing_class=tokenizer(),
            peft_config=lora,
        )


def train(kind, base, output, ranks=1, resume=None, load=hf.from_pretrained, **settings):
    """Each step sees all the rows."""
    parameters = ["experts.gate_up_proj", "experts.down_proj"]
    lora = peft.LoraConfig(
        r=2, target_modules=["o_proj"], target_parameters=parameters, task_type="CAUSAL_LM"
    )
    settings = SETTINGS | {"per_device_train_batch_size": len(ROWS) // ranks} | settings
    model = load(base)
    transformers.set_seed(42)
    if kind == "trl":
        trainer = sft_trainer(model, lora, str(output), settings)
    else:
        trainer = transformers.Trainer(
            peft.get_peft_model(model, lora),
            transformers.TrainingArguments(output, **settings),
            train_dataset=[{"input_ids": row, "labels": row} for row in ROWS],
        )
    trainer.train(resume and str(resume))
    return trainer


def train_and_resume(kind, base, folder, **settings):
    trainer = train(kind, base, folder / "straight", **settings)
    train(kind, base, folder / "resumed", resume=folder / "straight" / "checkpoint-2", **settings)
    return trainer


def adapter(run):
    return load_file(run / "checkpoint-4" / "adapter_model.safetensors")


def assert_trained_alike(run, expected):
    """Every B starts as zero, so all of it has been learned."""
    actual, expected = adapter(run), adapter(expected)
    assert actual.keys() == expected.keys()
    assert sum(".experts." in name for name in actual) == 4
    for name in expected:
        assert error(actual[name], expected[name]) < 2 * SAME_WEIGHTS, name


def assert_resumed(folder):
    torch.testing.assert_close(adapter(folder / "resumed"), adapter(folder / "straight"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "architecture"),
    [
        pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow)
        for case in itertools.product(TRAINERS, MIXTURES)
    ],
)
def test_it_trains_as_the_dense_twin_does_resumes_and_reloads(kind, architecture, tmp_path):
    save_bases(tmp_path, [architecture])
    model = train_and_resume(kind, base := tmp_path / architecture, tmp_path).model.eval()
    train(kind, base, tmp_path / "twin", load=lambda folder: dequantize_model(hf.from_pretrained(folder)))
    assert_trained_alike(tmp_path / "straight", tmp_path / "twin")
    assert_resumed(tmp_path)
    assert torch.equal(logits(hf.from_pretrained(tmp_path / "resumed" / "checkpoint-4")), logits(model))
    assert error(logits(hf.from_pretrained(base)), logits(model)) > 4 * SAME_WEIGHTS


@pytest.mark.parametrize(("architecture", "format"), [("gpt_oss", "mxfp4"), ("qwen3_moe", None)])
def test_the_example_fine_tunes_a_mixture(architecture, format, tmp_path, capsys):
    (quantize_model(tiny(architecture), format) if format else tiny(architecture)).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    with mock.patch("sys.argv", ["fine_tune.py", f"--model={tmp_path}"]):
        runpy.run_path(str(ROOT / "examples" / "fine_tune.py"), run_name="__main__")
    heading, *results = capsys.readouterr().out.splitlines()
    assert f"in {format or 'nvfp4'}, with LoRA on linear layers and experts" in heading
    assert [line.rpartition(": ")[2] for line in results] == ["ok", "ok"]


@contextlib.contextmanager
def fsdp_on_the_cpu():
    """accelerate takes up its FSDP plugin only on an accelerator, though nothing else in it needs one."""
    from accelerate.state import AcceleratorState, DistributedType

    original = AcceleratorState.__init__

    def initialize(state, *arguments, fsdp_plugin=None, **keywords):
        original(state, *arguments, fsdp_plugin=fsdp_plugin, **keywords)
        if fsdp_plugin := fsdp_plugin or vars(state).get("fsdp_plugin"):
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    with mock.patch.object(AcceleratorState, "__init__", initialize):
        yield


def refusals(mesh, base):
    model, messages = fully_shard(hf.from_pretrained(base), mesh=mesh), []
    lora = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    for call in (lambda: peft.get_peft_model(model, lora), model.dequantize):
        with pytest.raises(ValueError, match="sharded") as refusal:
            call()
        messages.append(str(refusal.value))
    return messages


def record(mesh, folder):
    """Returns how each run was wrapped, and how many bytes of elements this rank held."""
    rank, results = str(mesh.get_rank()), {}
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS))
    # accelerate's own name for the device is "cpu:0", to which transformers 5.17 cannot load an optimizer.
    os.environ.update(MASTER_ADDR="127.0.0.1", ACCELERATE_TORCH_DEVICE="cpu")
    results["refusals"] = refusals(mesh, folder / "gpt_oss")
    for way, settings in (("ddp", {}), ("fsdp", FSDP)):
        for kind in TRAINERS:
            for each in MIXTURES:
                with fsdp_on_the_cpu():
                    trainer = train_and_resume(
                        kind, folder / each, folder / way / kind / each, ranks=RANKS, **settings
                    )
                held = sum(weight._elements.numel() for weight in weights(trainer.model))
                results[way, kind, each] = type(trainer.model_wrapped).__name__, held
    return results


@pytest.mark.slow
def test_two_ranks_learn_what_one_process_does_and_resume(tmp_path):
    save_bases(tmp_path)
    first, second = on_two_ranks(record, tmp_path)
    assert "down_proj: an adapter cannot go on experts that are sharded" in first["refusals"][0]
    assert "is sharded. Load the model in one process" in first["refusals"][1]
    for kind in TRAINERS:
        for each in MIXTURES:
            model = train(kind, tmp_path / each, alone := tmp_path / "alone" / kind / each).model.eval()
            whole = sum(weight._elements.numel() for weight in weights(model))
            assert first["ddp", kind, each] == ("DistributedDataParallel", whole)
            assert (
                first["fsdp", kind, each]
                == second["fsdp", kind, each]
                == ("FSDPPeftModelForCausalLM", whole // 2)
            )
            for way in ("ddp", "fsdp"):
                assert_trained_alike((run := tmp_path / way / kind / each) / "straight", alone)
                assert_resumed(run)
                reloaded = hf.from_pretrained(run / "resumed" / "checkpoint-4")
                assert error(logits(reloaded), logits(model)) < SAME_WEIGHTS
            state = torch.load(
                tmp_path / "fsdp" / kind / each / "resumed/checkpoint-4/pytorch_model_fsdp.bin"
            )
            assert state.keys() - dict(model.named_buffers()).keys() == trainable(model).keys()
