"""Quantize a pretrained language model, and compare its memory, perplexity and text with bfloat16's.

Needs `pip install transformers`, and downloads the model (270 MB) on the first run. Runs on the GPU if there
is one. The CPU reference takes minutes, which `--formats nvfp4 --tokens 128` cuts to under one.
"""

import argparse
import copy
import hashlib
import itertools
import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gemm_amax.nn import quantize_model

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FORMATS = ("mxfp8", "mxfp8_e5m2", "nvfp4", "mxfp4")
# Sections of the Python language reference, which every Python has for `help()`.
TOPICS = ("objects", "execmodel")
WINDOW = 1024


def variants(format: str, weight_only: bool) -> list[tuple[str, str | None]]:
    """The rounding of the weights, and the format of the activations."""
    searched = [("mse", None)] if format.endswith("fp4") else []
    activations = [] if weight_only else ["mxfp8", format] if format == "mxfp4" else [format]
    return [("rceil", None), *searched, *(("rceil", each) for each in activations)]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--weight-only", action="store_true", help="leave out the quantized activations")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to score (default: the Python reference)")
    parser.add_argument("--tokens", type=int, default=2048, help="how many tokens of the text to score")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--new-tokens", type=int, default=6, help="how many tokens to generate")
    arguments = parser.parse_args()
    if arguments.tokens < 1 or arguments.new_tokens < 1:
        parser.error("--tokens and --new-tokens must be at least 1")
    return arguments


def megabytes(model: torch.nn.Module) -> float:
    return sum(tensor.nbytes for tensor in itertools.chain(model.parameters(), model.buffers())) / 1e6


def perplexity(model: Any, tokens: torch.Tensor) -> float:
    """Every token but the first is predicted once, from those before it in its window."""
    loss = 0.0
    for inputs, targets in zip(tokens[:-1].split(WINDOW), tokens[1:].split(WINDOW), strict=True):
        logits = model(inputs[None], use_cache=False).logits[0]
        loss += torch.nn.functional.cross_entropy(logits.float(), targets, reduction="sum").item()
    return math.exp(loss / (len(tokens) - 1))


def generate(model: Any, tokenizer: Any, prompt: str, count: int) -> str:
    inputs = tokenizer(prompt, return_tensors="pt").to(DEVICE)
    output = model.generate(**inputs, max_new_tokens=count, do_sample=False)
    return " ".join(tokenizer.decode(output[0], skip_special_tokens=True).split())


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments()
    if arguments.text:
        text = arguments.text.read_text(encoding="utf-8-sig")
    else:
        text = " ".join(word for topic in TOPICS for word in topics[topic].split())
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(text, return_tensors="pt").input_ids[0, : arguments.tokens + 1].to(DEVICE)
    if len(tokens) < 2:
        raise SystemExit(f"{arguments.text} is too short to score")
    dense = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).to(DEVICE)

    digest = hashlib.sha256(text.encode()).hexdigest()[:8]
    print(f"{arguments.model} on {DEVICE}, {len(tokens) - 1} tokens of a text with SHA-256 {digest}…\n")
    print("| Weights | Activations | Memory, MB | Perplexity | Greedy text |\n|---|---|--:|--:|---|")

    def report(model: Any, weights: str, activations: str | None) -> None:
        score = perplexity(model, tokens)
        sample = generate(model, tokenizer, arguments.prompt, arguments.new_tokens)
        cells = (weights, activations or "bfloat16", f"{megabytes(model):.1f}", f"{score:.2f}", sample)
        print(f"| {' | '.join(cells)} |", flush=True)

    report(dense, "bfloat16", None)
    for format in arguments.formats:
        for rounding, activations in variants(format, arguments.weight_only):
            model = quantize_model(copy.deepcopy(dense), format, activations=activations, rounding=rounding)
            report(model, format + ', "mse"' * (rounding == "mse"), activations)


if __name__ == "__main__":
    main()
