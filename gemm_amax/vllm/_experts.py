"""Our methods for vLLM's routed experts. vLLM routes, runs the shared experts, and reduces over the ranks."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, FusedMoEMethodBase
from vllm.model_executor.layers.quantization.online.moe_base import OnlineMoEMethodBase
from vllm.model_executor.utils import refill_derived, replace_parameter, set_weight_attrs

from gemm_amax._api import experts
from gemm_amax._api.activation import FUNCTIONS, Activation, Gated
from gemm_amax._tensor.tensor import BlockScaledTensor
from gemm_amax.nn._dense import Mount
from gemm_amax.nn._model_experts import interleaved
from gemm_amax.vllm._schemes import Scheme, UnservedError
from gemm_amax.vllm._settings import Settings
from gemm_amax.vllm._weights import Parts, StoredWeight, Weight, is_new
from gemm_amax_kernels.config.formats import FORMATS, FP8_BLOCK, MXFP4

STEMS = ("w13_", "w2_")
GPT_OSS_GATE = "swigluoai"  # the only one for which vLLM holds gate and up interleaved, as we do


def activation_of(moe: FusedMoEConfig) -> Activation:
    name, limit = moe.activation.value, moe.swiglu_limit
    alpha, offset = moe.swiglu_alpha or 1.0, moe.swiglu_beta or 0.0
    if name == GPT_OSS_GATE:  # vLLM's kernels have these numbers built in
        return Gated("silu", alpha=1.702, limit=7.0, up_offset=1.0)
    if name == "swigluoai_uninterleave" or (name, alpha, offset) == ("silu", 1, 0):
        return Gated("silu", alpha=alpha, limit=limit, up_offset=offset)
    function = name.removesuffix("_no_mul")
    if function not in FUNCTIONS or (alpha, limit, offset) != (1, None, 0):
        raise UnservedError(f"we have no activation {name} with {alpha=}, {limit=} and beta={offset}")
    return Gated(function) if moe.is_act_and_mul else function


def check_served(layer: Any) -> None:
    moe, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    # For a method like ours, vLLM gathers all ranks' tokens and scatters the sums. It has no other exchange.
    is_gathered = parallel.use_ag_rs_all2all_kernels and parallel.pcp_size == 1
    has_exchange = parallel.use_passthrough_all2all or (parallel.use_all2all_kernels and not is_gathered)
    for applies, reason in (
        (moe.is_lora_enabled, "we have no LoRA on experts (--lora-target-modules can leave them out)"),
        (parallel.enable_eplb, "we do not move experts for --enable-eplb"),
        (has_exchange, f"we do not exchange tokens by {parallel.all2all_backend} with these ranks"),
        (moe.moe_backend != "auto", f"--moe-backend is {moe.moe_backend}"),
        (moe.require_partial_expert_execution, "some experts are replaced by constants"),
        (layer.apply_router_weight_on_input and layer.top_k > 1, "each expert's input has its own weight"),
    ):
        if applies:
            raise UnservedError(reason)


class _Products:
    _weights: list[Any]  # in the order of STEMS
    _places: Tensor | None  # of all experts among this rank's

    def __init__(self, moe: FusedMoEConfig, settings: Settings) -> None:
        super().__init__(moe)  # type: ignore[call-arg]
        self.settings = experts.Settings(activation_of(moe), settings.activations, settings.precision)
        self._has_halves = moe.is_act_and_mul and moe.activation.value != GPT_OSS_GATE
        self._has_bias = moe.has_bias

    def _keep(self, layer: Any, gate_up: BlockScaledTensor, down: BlockScaledTensor) -> None:
        for held, weight in zip(self._weights, (gate_up, down), strict=True):
            held.keep(layer, weight)
        if self._has_bias and self._has_halves:
            replace_parameter(layer, "w13_bias", interleaved(layer.w13_bias.data, -1))
        # Another rank's expert is -1 here, and adds nothing. So is the index -1, which vLLM gives to padding.
        places = layer.expert_map
        refill_derived(
            self, "_places", None if places is None else torch.cat([places, places.new_full((1,), -1)])
        )
        self._call = experts.Experts()

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *shared: Any, **keywords: Any
    ) -> Tensor:
        if self._places is not None:
            topk_ids = self._places[topk_ids]
        if layer.apply_router_weight_on_input:
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        first, second = self._weights
        gate_up = experts.Matrix(first.on(layer), layer.w13_bias if self._has_bias else None)
        down = experts.Matrix(second.on(layer), layer.w2_bias if self._has_bias else None)
        return self._call.run(x, topk_ids, topk_weights, gate_up, down, self.settings)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """That describes weights to vLLM's own kernels."""


class GemmAmaxExperts(_Products, FusedMoEMethodBase):
    """For experts that are quantized in the checkpoint, with a scheme for gate and up, and one for down."""

    weight_dtype = "mxfp4"  # Under this name, gpt-oss's loader takes (N, K) matrices and cuts between blocks.

    def __init__(self, moe: FusedMoEConfig, schemes: list[Scheme], settings: Settings) -> None:
        if any(each.in_squares for each in schemes) and moe.intermediate_size_per_partition % FP8_BLOCK.size:
            raise UnservedError("a rank's part of an expert ends inside a block of 128")
        super().__init__(moe, settings.for_weights(*(scheme.format for scheme in schemes)))
        self._schemes, self._pads_to_blocks = schemes, moe.activation.value == GPT_OSS_GATE

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *others: Any, **keywords: Any
    ) -> tuple[int, int]:
        size, block = intermediate_size_per_partition, FORMATS[self._schemes[1].format].blocking.size
        return hidden_size, size + (
            -size % max(block, MXFP4.size) if self._pads_to_blocks and self.moe.tp_size > 1 else 0
        )

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        inner, projections = intermediate_size_per_partition, self.moe.w13_num_shards
        is_padded = inner * self.moe.tp_size > self.moe.intermediate_size
        sizes = (projections * inner, hidden_size, (projections,)), (hidden_size, inner, ())
        self._weights = []
        for stem, scheme, (n, k, scales) in zip(STEMS, self._schemes, sizes, strict=True):
            weight, rows = StoredWeight(scheme, k, stem, layer.layer_name), (num_experts, n)
            loader = self._loader(layer)
            most_rows = self.moe.intermediate_size if stem == STEMS[0] else hidden_size
            kind = "block" if scheme.in_squares else "group"
            weight.create(layer, rows, most_rows, loader, is_padded, quant_method=kind)
            if scheme.by_row:
                weight.create_global_scale(
                    layer, (*rows, 1), loader, is_padded=is_padded, quant_method="channel"
                )
            elif scheme.whole:
                weight.create_global_scale(layer, (num_experts, *scales), loader, quant_method="tensor")
            if self._has_bias:
                bias = torch.nn.Parameter(torch.zeros(rows, dtype=params_dtype), False)
                layer.register_parameter(f"{stem}bias", bias)
                set_weight_attrs(bias, {"weight_loader": loader})
            self._weights.append(weight)
        self._weights[1].split_from(self.moe.intermediate_size, ", or --enable-expert-parallel")

    def _loader(self, layer: Any) -> Any:
        return layer.weight_loader

    def process_weights_after_loading(self, layer: Any) -> None:
        first, second = self._weights
        gate_up, down = (self._with_scales_for_rows(each, each.read(layer)) for each in self._weights)
        if self._has_halves:
            gate_up = Parts._make(part if part is None else interleaved(part, -2) for part in gate_up)
        self._keep(layer, first.assemble(gate_up), second.assemble(down))

    @staticmethod
    def _with_scales_for_rows(weight: StoredWeight, parts: Parts) -> Parts:
        """A global scale for each expert is (E, 1, 1), and gate and up keep their own as (E, N, 1)."""
        if parts.whole is None or weight.scheme.by_row:
            return parts
        count, rows, _ = parts.elements.shape
        whole = parts.whole.view(count, -1, 1)
        return parts._replace(whole=whole.repeat_interleave(rows // 2, 1) if whole.shape[1] == 2 else whole)


class GemmAmaxOnlineExperts(_Products, OnlineMoEMethodBase):
    """For dense experts. vLLM holds a layer of them on the device only while it is quantized."""

    def __init__(self, moe: FusedMoEConfig, format: str, settings: Settings) -> None:
        if moe.activation.value == GPT_OSS_GATE:
            raise UnservedError("vLLM loads gpt-oss's dense experts in a way that no method can follow")
        super().__init__(moe, settings)
        sizes = moe.hidden_dim, moe.intermediate_size_per_partition
        self._weights = [Weight(format, k, stem) for stem, k in zip(STEMS, sizes, strict=True)]

    def process_weights_after_loading(self, layer: Any) -> None:
        def quantized(weight: Weight, has_halves: bool) -> BlockScaledTensor:
            name = f"{weight.stem}weight"
            mount, dense = Mount(weight.stem, name, "", has_halves=has_halves), getattr(layer, name).data
            return mount.quantize(f"{layer.layer_name}.{name}", dense, weight.format, "rceil")

        if is_new(layer):
            first, second = self._weights
            self._keep(layer, quantized(first, self._has_halves), quantized(second, False))
