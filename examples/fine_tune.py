"""Quantize a language model as it loads, teach it a few facts with LoRA, and reload the result.

Needs `pip install '.[hf]' peft`, and downloads the model (270 MB) on the first run. Runs on the GPU
if there is one, and takes a few minutes on a CPU.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from gemm_amax import hf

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


def main() -> None:
    arguments = parse_arguments()
    print(f"{arguments.model} in NVFP4, with LoRA, on {DEVICE}")
    config, batch = hf.BlockScaledConfig("nvfp4"), make_batch(arguments.model)
    base = AutoModelForCausalLM.from_pretrained(
        arguments.model, quantization_config=config, device_map=DEVICE
    )
    with tempfile.TemporaryDirectory() as folder:
        base.save_pretrained(Path(folder, "base"))
        torch.manual_seed(0)
        model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)
        losses = []
        for _ in range(arguments.steps):
            (loss := model(**batch).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        losses.append(loss_of(model, batch))
        report(f"the loss falls from {losses[0]:.2f} to {losses[-1]:.2f}", losses[-1] < 0.9 * losses[0])

        model.save_pretrained(Path(folder, "adapter"))
        base = hf.from_pretrained(Path(folder, "base"), device_map=DEVICE)
        reloaded = loss_of(PeftModel.from_pretrained(base, Path(folder, "adapter")), batch)
        report(f"reloaded, it is {reloaded:.2f}", reloaded == losses[-1])


if __name__ == "__main__":
    main()
