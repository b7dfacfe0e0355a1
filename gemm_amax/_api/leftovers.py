"""The warning about weights that a model's conversion leaves in high precision."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping

from torch import nn

# No module says whether it multiplies by a parameter. So every matrix and stack of matrices counts, but for
# those whose type or name tells of another use.
_CONVOLUTIONS = (nn.Conv1d, nn.ConvTranspose1d)  # The others' weights have more dimensions.
_LOOKUPS = (nn.Embedding, nn.EmbeddingBag)
_ROUTER_CLASS = re.compile(r"(Router|Gate|Gating)$")
_OTHER_CLASS = re.compile(r"(Norm|Embed|Embeddings?)(\d[dD])?$")
_OTHER_PARAMETER = re.compile(r"(^|_)(bias|emb|embed|embeddings?|log|pos|queries|scale|table|tokens?)($|_)")
_KINDS_IN_A_WARNING = 3


def warn_of_leftovers(
    model: nn.Module,
    who: str,
    settled: Collection[nn.Module],
    *,
    filter_fn: Callable[[nn.Module, str], bool] | None = None,
    reasons: Mapping[nn.Module, str] | None = None,
    stacklevel: int = 2,
) -> bool:
    """Warn once, in the name of `who`, of weights that look like a product's and that stay. Say if any do.

    Call it before swapping any layer. `settled` are the modules that will be converted or are kept on
    purpose. Any other with such a weight is reported, unless the user's `filter_fn(module, name)` rejects it.
    `reasons` says why a module stays, where the caller knows. `stacklevel` counts from the caller.
    """
    reasons, settled = reasons or {}, set(settled)
    names: dict[str, list[str]] = defaultdict(list)  # by reason
    weights: set[nn.Parameter] = set()
    for name, module in model.named_modules():
        own = [] if module in settled else _product_weights(module)
        if (own or module in reasons) and (filter_fn is None or filter_fn(module, name)):
            names[reasons.get(module) or _reason(module)].append(name or "the model")
            weights.update(own)
    if names:
        count = sum(map(len, names.values()))
        message = f"{who} leaves {count} layer(s) as they are: {_listed(names)}. {_size(weights, model)}"
        warnings.warn(message, stacklevel=stacklevel + 1)
    return bool(names)


def _product_weights(module: nn.Module) -> list[nn.Parameter]:
    kind, is_linear = type(module).__name__, isinstance(module, nn.Linear)
    if isinstance(module, (*_CONVOLUTIONS, *_LOOKUPS, nn.utils.parametrize.ParametrizationList)):
        return []
    if not is_linear and _OTHER_CLASS.search(kind):
        return []
    named = list(module.named_parameters(recurse=False))
    if nn.utils.parametrize.is_parametrized(module):
        originals = module.get_submodule("parametrizations").named_children()
        named += [(name, each) for name, held in originals for each in held.parameters(recurse=False)]
    weights = [each for name, each in named if _is_matrices(each) and not _OTHER_PARAMETER.search(name)]
    return [each for each in weights if each.dim() == 3] if _ROUTER_CLASS.search(kind) else weights


def _is_matrices(parameter: nn.Parameter) -> bool:
    if nn.parameter.is_lazy(parameter) or not parameter.is_floating_point() or parameter.itemsize == 1:
        return False
    return parameter.dim() in (2, 3) and min(parameter.shape[-2:]) > 1


def _reason(module: nn.Module) -> str:
    relation = "a subclass of" if isinstance(module, nn.Linear) else "not an"
    return f"{type(module).__name__} is {relation} nn.Linear"


def _listed(names: Mapping[str, list[str]]) -> str:
    kinds = [
        f"{first}{f' and {len(others)} more' if others else ''} ({reason})"
        for reason, (first, *others) in names.items()
    ]
    return ", ".join(kinds[:_KINDS_IN_A_WARNING]) + ", …" * (len(kinds) > _KINDS_IN_A_WARNING)


def _count(parameters: Iterable[nn.Parameter]) -> int:
    return sum(each.numel() for each in parameters if not nn.parameter.is_lazy(each))


def _size(weights: Collection[nn.Parameter], model: nn.Module) -> str:
    count, total = _count(weights), _count(model.parameters())
    size, unit = float(sum(each.numel() * each.itemsize for each in weights)), "bytes"
    for larger in ("kB", "MB", "GB", "TB"):
        if size >= 1000:
            size, unit = size / 1000, larger
    share = f"{count / max(total, 1):.1%} of the model, {size:.4g} {unit}"
    return f"{count:,} parameters ({share}) stay in high precision."
