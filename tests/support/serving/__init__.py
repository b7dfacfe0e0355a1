"""vLLM's real engine on a CPU, on loopback only. `cpu` and `worker` stand in for its C++ operators."""

import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from tests.support.models import TOKENS, error, layers, logits

# Without the first five, vLLM probes a public address, listens on every interface and reports usage.
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_MLA_DISABLE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
# It has the entry point by which vLLM finds the platform.
PLUGINS = Path(__file__).parent / "plugins"
_ENGINE = f"{__name__}.engine"
# Between two bfloat16 models with the same weights, which round at different places, we see up to 0.01.
# Giving the up projection the gate's global scale gives 0.04.
SAME_MODEL = 2.0**-6


def platform():
    return f"{__name__}.cpu.TorchCpu"


def in_a_process(function, *arguments, **keywords):
    """`function(engine, ...)`, where `engine` is our module of that name.

    vLLM keeps global state, and takes long to import. So each call is in a fork of a process that has.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([_ENGINE])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_call, function, arguments, keywords).result()


def _call(function, arguments, keywords):
    engine = importlib.import_module(_ENGINE)
    try:
        return function(engine, *arguments, **keywords)
    except ValueError as error:  # pydantic's kind cannot be pickled
        raise ValueError(str(error)) from error
    finally:
        engine.stop()


class Served(NamedTuple):
    log_probabilities: list
    methods: dict  # of the last rank, as `engine.methods` gives them
    lines: list  # that the plugin logged, if there is one rank


def serve(folder, settings=None, **options):
    return in_a_process(_serve, folder, settings, **options)


def _serve(engine, folder, settings, **options):
    llm = engine.start(folder, settings, **options)
    return Served(engine.log_probabilities(llm), llm.apply_model(engine.methods)[-1], engine.lines)


def distance(log_probabilities, model, tokens=TOKENS):
    """From those of a transformers model, relative to how much the tokens' differ.

    It leaves out the worst of the 18 places: in bfloat16, a router may break one near tie the other way.
    """
    pair = torch.tensor(log_probabilities), logits(model, tokens).float()
    actual, expected = ((each - each.mean(-1, keepdim=True)).flatten(0, 1) for each in pair)
    kept = (actual - expected).norm(dim=-1).argsort()[:-1]
    return error(actual[kept], expected[kept]) if actual.isfinite().all() else torch.inf


def assert_serves(served, model):
    assert distance(served.log_probabilities, model) < SAME_MODEL
    ours = {name for name, method in served.methods.items() if method.startswith("GemmAmax")}
    quantized = {name.rpartition(".")[2] for name in layers(model)}
    assert ("routed_experts" in ours, "o_proj" in ours) == ("experts" in quantized, "o_proj" in quantized)
    assert ("lm_head" in ours) == ("lm_head" in quantized)
