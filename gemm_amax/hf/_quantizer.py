"""Our answers to the questions that transformers asks of a quantized model."""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantizer

from gemm_amax.hf import _methods, _reopen, _save, _save_pretrained
from gemm_amax.hf._config import METHOD, AsStored, BlockScaledConfig
from gemm_amax.hf._load import Loader
from gemm_amax.nn import _adapters, dequantize_model
from gemm_amax_kernels.config.formats import FORMATS


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    is_trainable = True  # with adapters
    is_compileable = True
    _built: tuple[Any, list[str]] | None = None  # the model on meta, and its checkpoint's files
    _loader: Loader | None = None
    _is_dense = False  # so transformers loads all of it

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Any = None, **_: Any
    ) -> None:
        if not checkpoint_files:
            raise ValueError(
                "BlockScaledConfig: expected a checkpoint's files; use quantize_model on a state_dict"
            )
        self._built = model, checkpoint_files

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any, **__: Any) -> list[Any]:
        """The first call comes once the model is built, and has the rules for its keys, the user's too."""
        if self._built:
            config, (model, files), self._built = self.quantization_config, self._built, None
            request = config if isinstance(config, AsStored) else AsStored({}, config)
            (saved := _reopen.Saved(files)).untie(model)
            self._is_dense = saved.is_dense and request.dense is None
            if not self._is_dense:
                self._loader = Loader(model, files, weight_conversions, request)
        return weight_conversions

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if self._loader is None or param_name not in self._loader.formats:
            return param.element_size()
        blocking = FORMATS[self._loader.formats[param_name]].blocking
        return (blocking.bits + blocking.scale.bits / blocking.size) / 8

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        loader, self._loader = self._loader, None
        if loader is not None:
            loader.finish()
        elif not self._is_dense:
            raise RuntimeError(
                "This version of transformers never gave gemm-amax the rules for the model's keys"
            )
        attach(model, self)
        if _save.layers_of(model):
            model.config.quantization_config = dict(_save.OWN_FORMAT)
        else:  # every weight was expanded
            del model.config.quantization_config
            model.is_quantized = False
        return model

    def dequantize(self, model: Any, dtype: Any = None) -> Any:
        return dequantize_model(model, dtype)

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any, *_: Any, **__: Any) -> tuple[Any, dict[str, str]]:
        return _save_pretrained.prepared_for(model)


def _load_adapter(model: Any, *arguments: Any, **keywords: Any) -> Any:
    """To peft, an adapter that is loaded for training looks like a new one."""
    _adapters.check_not_on_disk(model)
    return type(model).load_adapter(model, *arguments, **keywords)


# transformers refuses these casts once a model `is_quantized`. They leave our layers' values alone.
_METHODS: _methods.Functions = {
    "half": nn.Module.half,
    "float": nn.Module.float,
    "load_adapter": _load_adapter,
    **_save_pretrained.METHODS,
}


def attach(model: nn.Module, quantizer: Quantizer | None = None) -> bool:
    """Teach every model in it to save our layers. False if it has another library's quantizer."""
    quantizer = quantizer or Quantizer(AsStored({}, None), pre_quantized=False)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.hf_quantizer = getattr(module, "hf_quantizer", None) or quantizer
            if isinstance(module.hf_quantizer, Quantizer):
                _methods.override(module, _METHODS)
                module.config._is_quantized = True  # as after loading: Jamba then takes another path
    return isinstance(getattr(model, "hf_quantizer", None), Quantizer)


def detach(model: nn.Module) -> None:
    """Every model in it is dense again, and saves as transformers' own do."""
    for module in model.modules():
        if isinstance(quantizer := vars(module).get("hf_quantizer"), Quantizer):
            quantizer.remove_quantization_config(module)
            vars(module.config).pop("_is_quantized", None)
            # The rules for keys that the load has used lack those of the weights that we read.
            for name in (*_METHODS, "_weight_conversions"):
                vars(module).pop(name, None)


def prepare_to_save(model: nn.Module, config: BlockScaledConfig) -> None:
    """For `quantize_model`. Without this, `save_pretrained` writes files that load as random weights."""
    attach(model, Quantizer(config, pre_quantized=False))
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.is_quantized = True  # so that Trainer asks for an adapter
