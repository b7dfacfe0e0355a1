"""transformers' own plans for tensor and expert parallelism: two ranks, beside one process."""

import re
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp

from gemm_amax.nn import quantize_model
from tests.support.foreign import tiny, write_block_fp8
from tests.support.models import SAME_WEIGHTS, TOKENS, error, layers, logits, weights
from tests.support.ranks import RANKS, on_two_ranks

transformers = pytest.importorskip("transformers")
from gemm_amax import hf  # noqa: E402

# Halves of these still fill the 128 rows and columns to which scales and elements are padded.
SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 4}
TENSORS, EXPERTS = {"tp_size": RANKS}, {"tp_size": RANKS, "ep_size": RANKS}
INSIDE_EXPERTS = {
    "model.layers.*.mlp.experts.gate_up_proj": "packed_colwise",
    "model.layers.*.mlp.experts.down_proj": "rowwise",
    "model.layers.*.mlp.experts": "moe_tp_experts",
}
CASES = {
    "llama-stored": TENSORS,
    "llama-dense": TENSORS,
    "llama-expanded": TENSORS,
    "mixtral-stored": EXPERTS,
    "mixtral-fp8": TENSORS | {"tp_plan": INSIDE_EXPERTS},
    "llama-fp8": TENSORS,
    "mixtral-dense": TENSORS | {"tp_plan": INSIDE_EXPERTS},
    "gpt_oss-stored": EXPERTS,
    "gpt_oss-dense": EXPERTS | {"ep_implementation": "all_to_all"},
}

CHECKPOINTED = ("llama-stored", "llama-fp8", "mixtral-stored", "mixtral-dense", "gpt_oss-stored")


def write(case, folder):
    architecture, how = case.split("-")
    dense = tiny(architecture, attention_bias=True, **SIZES)
    if how in ("expanded", "fp8"):
        write_block_fp8(dense, folder / case, block=(128, 128) if how == "fp8" else (64, 64))
    else:
        (dense if how == "dense" else quantize_model(dense, "nvfp4")).save_pretrained(folder / case)


def load(case, folder, **distributed):
    options = {"quantization_config": hf.BlockScaledConfig("nvfp4")} if case.endswith("dense") else {}
    if distributed:
        options["distributed_config"] = transformers.DistributedConfig(**distributed)
    with warnings.catch_warnings(action="ignore"):
        return hf.from_pretrained(folder / case, dtype=torch.float32, **options)


def measure(model):
    embedded = torch.randn(2, 8, 256, generator=torch.Generator().manual_seed(0)).requires_grad_()
    model(inputs_embeds=embedded, use_cache=False).logits.square().sum().backward()
    planned = ("experts",) if model.config.model_type == "gpt_oss" else ("experts", "proj")  # by transformers
    blocks = [layer for name, layer in layers(model).items() if name.endswith(planned)]
    return {
        "logits": logits(model).clone(),
        "gradient": embedded.grad.clone(),
        "tokens": model.generate(TOKENS[:1], max_new_tokens=3, do_sample=False),
        "bytes": sum(weight.nbytes for layer in blocks for weight in weights(layer)),
    }


def record(mesh, folder):
    results = {case: measure(load(case, folder, **distributed)) for case, distributed in CASES.items()}
    for case in CHECKPOINTED:
        dcp.save(load(case, folder, **CASES[case]).state_dict(), checkpoint_id=folder / f"{case}-dcp")
    for name, mistake in {
        "cut": lambda: load("narrow", folder, **TENSORS),
        "fsdp": lambda: load("llama-stored", folder, fsdp_size=RANKS),
        "save": lambda: load("llama-stored", folder, **TENSORS).save_pretrained(folder / "again"),
    }.items():
        with pytest.raises(ValueError) as caught:  # noqa: PT011, as the tests match the message
            mistake()
        results[name] = str(caught.value)
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for case in CASES:
        write(case, folder)
    quantize_model(tiny("llama", intermediate_size=96), "mxfp4").save_pretrained(folder / "narrow")
    return folder


@pytest.fixture(scope="module")
def records(folder):
    return on_two_ranks(record, folder)


@pytest.mark.parametrize("case", CASES)
def test_ranks_match_one_process_and_hold_half_of_the_bytes(records, folder, case):
    alone = measure(load(case, folder))
    for results in (each[case] for each in records):
        # Sums in another order round a few of the next layer's inputs the other way.
        assert error(results["logits"], alone["logits"]) < SAME_WEIGHTS / 8
        assert error(results["gradient"], alone["gradient"]) < SAME_WEIGHTS / 8
        assert torch.equal(results["tokens"], alone["tokens"])
        assert results["bytes"] == pytest.approx(alone["bytes"] / RANKS, rel=0.02)


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
@pytest.mark.parametrize("case", CHECKPOINTED)
def test_a_distributed_checkpoint_has_every_ranks_part(records, folder, case):
    state = load(case, folder).state_dict()
    stored = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
    dcp.load(stored, checkpoint_id=folder / f"{case}-dcp")
    assert [key for key in state if not torch.equal(stored[key], state[key])] == []


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("cut", r"down_proj\.weight: this rank's inputs .* of 96 cut through a block of 32"),
        ("fsdp", "^fsdp_size: expected 1"),
        ("save", "holds only the shard of rank"),
    ],
)
def test_every_rank_refuses_with_the_cause(records, folder, mistake, message):
    assert all(re.search(message, each[mistake]) for each in records)
    assert not list((folder / "again").glob("*"))
