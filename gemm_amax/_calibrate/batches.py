"""The batches that a user gives, and running a model on one."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from api_base import checks, torch_compat

Batches = Iterable[Tensor | Mapping[str, Any]]


class Batch(NamedTuple):
    args: tuple[Tensor, ...]
    kwargs: dict[str, Any]
    device: torch.device

    @property
    def tokens(self) -> Tensor | None:
        tokens = self.args[0] if self.args else self.kwargs.get("input_ids")
        return None if tokens is None or tokens.is_floating_point() else tokens

    def real_rows(self, rows: Tensor) -> Tensor:
        """Which are no padding, if there is a row for each token. Otherwise all."""
        mask = self.kwargs.get("attention_mask")
        if isinstance(mask, Tensor) and mask.dim() == 2 and mask.numel() == len(rows):
            return mask.flatten().to(rows.device) != 0
        return rows.new_ones(len(rows), dtype=torch.bool)

    def run(self, model: nn.Module) -> Any:
        device = home(model)  # which is meta if accelerate has offloaded it, and then its hooks move inputs
        args, kwargs = moved((self.args, self.kwargs), None if device.type == "meta" else device, copy=True)
        configs = (getattr(each, "config", None) for each in model.modules())
        if hasattr(model, "config") and any(getattr(config, "use_cache", False) for config in configs):
            kwargs["use_cache"] = False
        return model(*args, **kwargs)

    def logits(self, model: nn.Module) -> Tensor:
        output = self.run(model)
        logits = getattr(output, "logits", output)
        checks.require(isinstance(logits, Tensor), "model", "an output with logits", type(output).__name__)
        return logits.to(self.device) if logits.is_cpu else logits


def read(name: str, given: Any) -> list[Batch]:
    expected = "an iterable of token tensors, or of dicts of the model's keywords"
    is_several = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
    checks.require(is_several, name, expected, type(given).__name__)
    batches: list[Batch] = []
    for each in given:
        args, kwargs = ((), dict(each)) if isinstance(each, Mapping) else ((each,), {})
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if not (tensors and tensors[0].dim() and tensors[0].numel()):
            got = f"shape {tuple(tensors[0].shape)}" if tensors else f"a {type(each).__name__} with no tensor"
            raise ValueError(f"{name}: expected {expected}, got {got} as batch {len(batches)}")
        if tensors[0].dim() == 1:  # one sequence, as a data set yields it
            args, kwargs = torch_compat.tree_map_only(Tensor, lambda row: row[None], (args, kwargs))
        batches.append(Batch(args, kwargs, tensors[0].device))
    checks.require(bool(batches), name, "at least one batch", "none")
    return batches


def home(module: nn.Module) -> torch.device:
    return next((each.device for each in module.parameters()), torch.device("cpu"))


def moved(tree: Any, device: torch.device | None, copy: bool = False) -> Any:
    return torch_compat.tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=copy), tree)


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """With no dropout, gradients or autocast, whatever the caller has on."""
    modes = {module: module.training for module in model.modules()}
    has_fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        model.eval()
        torch.backends.mha.set_fastpath_enabled(False)  # on which torch's encoders call none of their layers
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(has_fast_path)
        for module, mode in modes.items():
            module.training = mode
