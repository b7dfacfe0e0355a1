"""Teach a quantized language model a few facts with LoRA, and reload the result.

A dense checkpoint is quantized to NVFP4 as it loads, and a quantized one keeps its bits. In a mixture, such
as `--model openai/gpt-oss-20b`, the experts get adapters too.

Needs `pip install '.[hf]' peft`, and downloads the default model (270 MB) on the first run. Runs on the
GPU if there is one, and takes a few minutes on a CPU.
"""

import argparse
import gc
import tempfile
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoTokenizer

from gemm_amax import BlockScaledTensor, hf
from gemm_amax.nn import BlockScaledExperts

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FACTS = [
    "A block of NVFP4 has sixteen elements.",
    "A block of MXFP4 has thirty-two elements.",
    "The scale of an MX block is a power of two.",
    "The largest value of E2M1 is six.",
]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=12)
    return parser.parse_args()


def make_batch(name: str) -> dict[str, torch.Tensor]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(FACTS, return_tensors="pt", padding=True).to(DEVICE)
    return {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}


@torch.no_grad()
def loss_of(model: Any, batch: dict[str, torch.Tensor]) -> float:
    return model(**batch).loss.item()


def report(what: str, is_right: bool) -> None:
    print(f"{what}: {'ok' if is_right else 'WRONG'}")
    if not is_right:
        raise SystemExit(1)


def load(name: str) -> Any:
    is_quantized = hasattr(AutoConfig.from_pretrained(name), "quantization_config")
    config = None if is_quantized else hf.BlockScaledConfig("nvfp4")
    return hf.from_pretrained(name, quantization_config=config, device_map=DEVICE)


def with_lora(name: str) -> Any:
    base = load(name)
    formats = sorted({each.format for each in base.parameters() if isinstance(each, BlockScaledTensor)})
    is_mixture = any(isinstance(each, BlockScaledExperts) for each in base.modules())
    places = "linear layers and experts" if is_mixture else "linear layers"
    print(f"{name} in {' and '.join(formats)}, with LoRA on {places}, on {DEVICE}")
    experts = ["experts.gate_up_proj", "experts.down_proj"] if is_mixture else None
    torch.manual_seed(0)
    return get_peft_model(
        base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", target_parameters=experts)
    )


def train(model: Any, batch: dict[str, torch.Tensor], steps: int, folder: str) -> float:
    """Saves the adapter, and returns its loss."""
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)
    losses = []
    for _ in range(steps):
        (loss := model(**batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    losses.append(loss_of(model, batch))
    report(f"the loss falls from {losses[0]:.2f} to {losses[-1]:.2f}", losses[-1] < 0.9 * losses[0])
    model.save_pretrained(folder)
    return losses[-1]


def main() -> None:
    arguments = parse_arguments()
    batch = make_batch(arguments.model)
    with tempfile.TemporaryDirectory() as folder:
        trained = train(with_lora(arguments.model), batch, arguments.steps, folder)
        gc.collect()  # or both models would be in memory
        reloaded = loss_of(PeftModel.from_pretrained(load(arguments.model), folder), batch)
        report(f"reloaded, it is {reloaded:.2f}", reloaded == trained)


if __name__ == "__main__":
    main()
