"""One module for each suite. To add one, define its `SUITE` and list it here."""

from benchmarks.suites import (
    decode,
    expert_layer,
    experts,
    fp8,
    gemm,
    generate,
    host,
    layer_host,
    layers,
    llama,
    mlp,
    model,
    new_m,
    portable,
    quantize,
    serve,
    stack_host,
    train,
)

_PRODUCTS = (gemm, decode, portable, llama, fp8, quantize)
_HOST_TIME = (host, layer_host, new_m, stack_host)
_EXPERTS = (experts, expert_layer)
_MODELS = (layers, mlp, model, generate, serve, train)
SUITES = {module.SUITE.name: module.SUITE for module in (*_PRODUCTS, *_HOST_TIME, *_EXPERTS, *_MODELS)}
