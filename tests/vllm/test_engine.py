"""What vLLM does with a model besides loading it: new weights, LoRA, torch.compile, and the server."""

import json
import multiprocessing
import os
import socket
import sys
import time
import urllib.request

import pytest
import torch

from gemm_amax._api import linear
from gemm_amax.nn import quantize_model
from tests.support.foreign import stored
from tests.support.models import TOKENS
from tests.support.serving import SAME_MODEL, distance, in_a_process

_SECONDS_TO_START = 240


def _reloaded(engine, old, new, settings, mode, **options):
    os.environ["VLLM_RELOAD_MODE"] = mode
    llm = engine.start(old, settings, **options)
    model = engine.model_of(llm)
    engine.log_probabilities(llm)
    before = {name: (each, each.data_ptr(), each._version) for name, each in model.named_parameters()}
    for folder in (old, new):
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": stored(folder).items()})
    after = dict(model.named_parameters())
    assert after.keys() == before.keys()
    assert [
        name for name, (each, at, _) in before.items() if after[name] is not each or each.data_ptr() != at
    ] == []
    # The calls may remember facts about a weight until its version changes.
    narrow = [name for name, each in after.items() if each.dtype == torch.uint8]
    assert narrow
    assert all(after[name]._version > before[name][2] for name in narrow)
    assert {type(after[name]) for name in narrow} == {torch.nn.Parameter}
    return engine.log_probabilities(llm)


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("compressed nvfp4 experts", "direct", {}),
        ("compressed nvfp4 experts", "layerwise", {}),
        ("gpt-oss", "direct", {}),
        ("fp8 block experts", "direct", {}),
        ("own gpt-oss", "layerwise", {}),
        ("own gpt-oss", "direct", {}),
        ("modelopt mixed experts", "direct", {"load_format": "dummy"}),
        ("dense experts", "auto", {}),
    ],
)
def test_new_weights_load_at_the_old_addresses(name, mode, options, checkpoint, hf):
    from transformers import AutoModelForCausalLM

    old, new, settings = (
        checkpoint(name),
        checkpoint(name, 1),
        {"format": "nvfp4"} if "dense" in name else None,
    )
    values = in_a_process(_reloaded, old, new, settings, mode, **options)
    model = (
        quantize_model(AutoModelForCausalLM.from_pretrained(new), "nvfp4")
        if settings
        else hf.from_pretrained(new)
    )
    assert distance(values, model) < SAME_MODEL


def _with_adapter(engine, folder, adapter, **options):
    from vllm.lora.request import LoRARequest

    llm = engine.start(folder, enable_lora=True, max_lora_rank=8, **options)
    request = LoRARequest("adapter", 1, str(adapter))
    return engine.log_probabilities(llm), engine.log_probabilities(llm, lora_request=request), engine.lines


@pytest.mark.parametrize(
    ("name", "targets", "options"),
    [
        ("compressed nvfp4", ["q_proj", "v_proj", "up_proj", "down_proj"], {}),
        ("modelopt mixed experts", ["q_proj", "o_proj"], {"lora_target_modules": ["qkv_proj", "o_proj"]}),
    ],
)
def test_lora_on_linear_layers(name, targets, options, checkpoint, hf, tmp_path):
    import peft

    config = peft.LoraConfig(r=8, target_modules=targets, init_lora_weights=False)
    (adapted := peft.get_peft_model(hf.from_pretrained(checkpoint(name)), config)).save_pretrained(tmp_path)
    plain, with_adapter, lines = in_a_process(_with_adapter, checkpoint(name), tmp_path, **options)
    assert distance(plain, hf.from_pretrained(checkpoint(name))) < SAME_MODEL
    assert distance(with_adapter, adapted) < SAME_MODEL < distance(plain, adapted) / 4
    assert lines == []


def _compiled(engine, folder, backend):
    os.environ["VLLM_CPU_CI_ENV"] = "1" if backend == "eager" else "0"  # by which a CPU's backend is chosen
    torch.compiler.set_stance("default")
    llm = engine.start(folder, enforce_eager=False)
    engine.log_probabilities(llm, TOKENS[:1, :5])
    del linear.Linear.run  # The graph has our op, and serves every number of tokens.
    return engine.log_probabilities(llm)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_torch_compile(backend, checkpoint, hf):
    values = in_a_process(_compiled, checkpoint("compressed nvfp4"), backend)
    assert distance(values, hf.from_pretrained(checkpoint("compressed nvfp4"))) < SAME_MODEL


def _vllm(arguments):
    """The command, in a fork that has imported vLLM already."""
    from vllm.entrypoints.cli.main import main

    os.environ |= {"VLLM_WORKER_MULTIPROC_METHOD": "fork", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    sys.argv = ["vllm", *map(str, arguments)]
    main()


def _ask_a_server(engine, folder, request, options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = f"serve {folder} --quantization gemm_amax --host 127.0.0.1 --port {port} "
    command += f"--enforce-eager --max-model-len 32 --kv-cache-memory-bytes 4194304 {options}"
    (server := multiprocessing.get_context("fork").Process(target=_vllm, args=(command.split(),))).start()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    post = (
        f"http://127.0.0.1:{port}/v1/completions",
        json.dumps(request).encode(),
        {"Content-Type": "application/json"},
    )
    deadline = time.monotonic() + _SECONDS_TO_START
    try:
        while True:
            try:
                answer = json.load(direct.open(urllib.request.Request(*post), timeout=_SECONDS_TO_START))
                assert engine.listeners() == {"127.0.0.1"}
                return answer
            except urllib.error.URLError as error:
                is_starting = isinstance(error.reason, ConnectionRefusedError) and server.is_alive()
                if not is_starting or time.monotonic() > deadline:
                    raise RuntimeError(f"the server did not answer: {error}") from None
                time.sleep(0.2)
    finally:
        server.terminate()
        server.join()


def test_vllm_serve_answers_a_request(checkpoint):
    from transformers import AutoModelForCausalLM

    folder, prompt = checkpoint("dense experts"), TOKENS[0].tolist()
    request = {"prompt": " ".join(map(str, prompt)), "max_tokens": 4, "temperature": 0, "logprobs": 0}
    answer = in_a_process(_ask_a_server, folder, request, "--additional-config.gemm_amax.format mxfp4")
    chosen = answer["choices"][0]["logprobs"]
    tokens = torch.tensor(prompt + [int(token) for token in chosen["tokens"]])
    model = quantize_model(AutoModelForCausalLM.from_pretrained(folder), "mxfp4")
    expected = model(tokens[None]).logits[0, -5:-1].float().log_softmax(-1)[range(4), tokens[-4:]]
    assert (torch.tensor(chosen["token_logprobs"]) - expected).abs().max() < 2.0**-6  # a bfloat16 of 2 to 4
