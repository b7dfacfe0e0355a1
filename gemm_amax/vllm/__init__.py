"""The plugin behind `vllm serve MODEL --quantization gemm_amax`. vLLM finds it by its entry point.

vLLM still reads the checkpoint, joins the projections and shards them. We give it a method for each layer.

    _entry      what is registered. It hands a checkpoint to the config for its convention.
    _configs    vLLM's own configs, and `_saved` for our own format. Each finds a layer's `Scheme`.
    _methods    chooses among our methods and vLLM's, under the user's `_settings`.
    _linear     the methods. They make the parameters that vLLM loads, and then put the kernels' layout in
    _experts    the same memory (`_weights`).
"""

__all__ = ["register"]


def register() -> None:
    """Every process of vLLM calls this, so it adds one name, and imports none of vLLM's layers."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from gemm_amax.vllm._entry import NAME, GemmAmaxConfig

    register_quantization_config(NAME)(GemmAmaxConfig)
