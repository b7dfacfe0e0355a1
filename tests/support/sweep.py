"""Quantize, save and open architectures. It prints a line of JSON for each.

    python -m tests.support.sweep [--sample N] [PATTERN]

Each has a process of its own, since a default config may ask for any amount of memory or time.
"""

import argparse
import copy
import json
import multiprocessing
import os
import random
import re
import resource
import tempfile
import warnings

os.environ |= {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}  # some default configs name a backbone

import torch
import transformers

from gemm_amax import hf
from gemm_amax.nn import quantize_model
from tests.support import architectures
from tests.support.architectures import logits
from tests.support.models import SAME_WEIGHTS, dequantized, layers

FORMATS = ("nvfp4", "mxfp4")
MOST_BYTES = 6 << 30
MOST_SECONDS = 300


def distance(actual, expected):
    """The median over tokens, since a rounding may send a few of them to other experts."""
    if actual.shape != expected.shape or not torch.equal(actual.isfinite(), expected.isfinite()):
        return float("inf")
    actual, expected = (each.nan_to_num(0, 0, 0) for each in (actual, expected))
    if expected.dim() < 3:
        return ((actual - expected).norm() / expected.norm()).item()
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()


def outcome(check):
    """One of "same", "wrong", and "raises" with the reason."""
    try:
        return "same" if check() else "wrong"
    except Exception as error:
        return f"raises {type(error).__name__}: {error}"[:300]


def has_same_state(actual, expected):
    actual, expected = actual.state_dict(), expected.state_dict()
    return actual.keys() == expected.keys() and all(torch.equal(actual[key], expected[key]) for key in actual)


def outcomes(dense_folder, cls, format):
    dense = cls.from_pretrained(dense_folder)
    model = quantize_model(copy.deepcopy(dense), format)
    if not layers(model):
        return {}
    twin = dequantized(model, dense)
    exact = logits(twin)
    # What 16 bits cost this architecture, in transformers' own code.
    rounded = copy.deepcopy(dense)
    matrices = {key: each.bfloat16() for key, each in twin.named_parameters() if each.dim() > 1}
    rounded.load_state_dict(matrices, strict=False)
    bound = SAME_WEIGHTS + 4 * distance(logits(rounded), exact)

    def quantized_as_it_loads():
        return cls.from_pretrained(dense_folder, quantization_config=hf.BlockScaledConfig(format))

    def ours():
        return torch.equal(logits(hf.from_pretrained(folder, auto_class=cls)), logits(model))

    def plain():
        opened, report = cls.from_pretrained(folder, output_loading_info=True)
        return distance(logits(opened), exact) < bound and not report["missing_keys"]

    with tempfile.TemporaryDirectory() as folder:
        return {
            "twin": outcome(lambda: distance(logits(model), exact) < bound),
            "entries": outcome(lambda: has_same_state(quantized_as_it_loads(), model)),
            "save": outcome(lambda: model.save_pretrained(folder) is None),
            "ours": outcome(ours),
            "plain": outcome(plain),
        }


def trial(name, sender):
    """It sends what it knows so far, so that a death counts against us only once the dense model works."""
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    with tempfile.TemporaryDirectory() as folder:
        try:
            (dense := architectures.build(name)).save_pretrained(folder)
            again = type(dense).from_pretrained(folder)
            assert distance(logits(again), logits(dense)) < 4 * SAME_WEIGHTS, "it does not come back dense"
            logits(again.float())
        except Exception as error:
            return sender.send({"unbuilt": f"{type(error).__name__}: {error}"[:200]})
        sender.send({"outcomes": {"all": {"run": "raises, hangs or runs out of memory"}}})
        found = {format: outcomes(folder, type(dense), format) for format in FORMATS}
        sender.send({"outcomes": found} if any(found.values()) else {"unbuilt": "nothing to quantize"})


def in_a_process(name):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    (process := context.Process(target=trial, args=(name, sender))).start()
    process.join(MOST_SECONDS)
    process.kill()
    result = {"unbuilt": "hangs or runs out of memory"}
    while receiver.poll():
        result = receiver.recv()
    return result


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--sample", type=int, help="stop when so many were built, in a seeded order")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    import compressed_tensors.compressors  # noqa: F401, once for all processes

    names, built = [name for name in architectures.names() if re.search(arguments.pattern, name)], 0
    if arguments.sample:
        random.Random(0).shuffle(names)
    for name in names:
        result = in_a_process(name)
        print(json.dumps({"name": name} | result), flush=True)
        if (built := built + ("outcomes" in result)) == arguments.sample:
            break


if __name__ == "__main__":
    main()
