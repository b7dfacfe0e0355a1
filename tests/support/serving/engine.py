"""What runs in an engine's process. Importing this sets that process up for vLLM, and imports it."""

import gc
import logging
import os
import sys

from tests.support.serving import ENVIRONMENT, PLUGINS

os.environ.update(ENVIRONMENT)
sys.path.append(str(PLUGINS))
sys.modules["triton"] = None  # vLLM would launch kernels with it

import psutil  # noqa: E402
import torch  # noqa: E402
import vllm.entrypoints.cli.serve  # noqa: E402, F401
from vllm import LLM, ModelRegistry, SamplingParams  # noqa: E402
from vllm.model_executor.determinism import batch_invariant  # noqa: E402
from vllm.model_executor.layers.quantization import get_quantization_config  # noqa: E402
from vllm.utils.import_utils import resolve_obj_by_qualname  # noqa: E402
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend  # noqa: E402

import tests.support.serving.worker  # noqa: E402, F401
from tests.support.models import TOKENS  # noqa: E402

OPTIONS = {
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "max_model_len": 32,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 2,
    "max_logprobs": -1,
    "enable_prefix_caching": False,
    "kv_cache_memory_bytes": 2**22,
}
# vLLM would inspect each of these in a process of its own.
for name in ("Qwen3Moe", "Mixtral", "GptOss", "DeepseekV3", "Transformers"):
    lazy = ModelRegistry.models[architecture := f"{name}ForCausalLM"]
    ModelRegistry.register_model(
        architecture, resolve_obj_by_qualname(f"{lazy.module_name}.{lazy.class_name}")
    )
get_quantization_config("fp8")  # which imports them all
torch.compiler.set_stance("force_eager")  # vLLM compiles some functions even in eager mode
gc.freeze()  # vLLM collects garbage often as it starts

lines = []  # that the plugin has logged
logging.getLogger("vllm.gemm_amax").addFilter(lambda record: lines.append(record.getMessage()) or True)
_started = []


def start(folder, settings=None, **options):
    ours = {"quantization": "gemm_amax", "additional_config": {"gemm_amax": settings} if settings else {}}
    _started.append(llm := LLM(str(folder), **OPTIONS | ours | options))
    return llm


def allow_batch_invariance():
    """vLLM's switch puts Triton's products in place of torch's, and asks the attention to take part."""
    batch_invariant.enable_batch_invariant_mode = lambda: None
    CPUAttentionBackend.supports_batch_invariance = classmethod(lambda _: True)


def listeners():
    """The addresses on which this process and its children listen."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = (
        each for process in processes if process.status() != "zombie" for each in process.net_connections()
    )
    return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}


def stop():
    addresses = listeners()
    for llm in _started:
        llm.llm_engine.engine_core.shutdown()
    assert addresses <= {"127.0.0.1"}


def log_probabilities(llm, prompts=TOKENS, **options):
    """Of every token at each place of the prompts, as lists."""
    settings = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=-1, logprobs=-1, detokenize=False)
    outputs = llm.generate(
        [{"prompt_token_ids": row} for row in prompts.tolist()], settings, use_tqdm=False, **options
    )
    places = ([*each.prompt_logprobs[1:], *each.outputs[0].logprobs] for each in outputs)
    return [[[place[token].logprob for token in sorted(place)] for place in row] for row in places]


def model_of(llm):
    """Of an engine with one rank."""
    return llm.llm_engine.model_executor.driver_worker.get_model()


def methods(model):
    """The classes of the layers' methods, by the last part of the layers' names."""
    layers = ((name.rpartition(".")[2], each) for name, each in model.named_modules())
    return {
        name: type(each.quant_method).__name__ for name, each in layers if getattr(each, "quant_method", None)
    }
