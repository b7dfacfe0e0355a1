"""Methods that one model has in place of its class's. Its copies and pickles have them too."""

import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any

Functions = Mapping[str, Callable[..., Any]]


def override(model: Any, functions: Functions) -> None:
    vars(model).update({name: _Method(model, name, functions) for name in functions})


def shallow_copy(cls: type, attributes: dict[str, Any]) -> Any:
    """With the methods of its class."""
    twin: Any = object.__new__(cls)
    vars(twin).update({name: each for name, each in attributes.items() if not isinstance(each, _Method)})
    return twin


class _Method:
    """A bound method would make a cycle, and `del model` would then free no GPU memory.

    So this holds the model weakly. That alone would not do: in `load().save_pretrained(…)`, the model is gone
    before the call. It also holds the model's attributes, and leaves them when the model goes.
    """

    def __init__(self, model: Any, name: str, functions: Functions) -> None:
        self._class, self._name, self._functions = type(model), name, functions
        self._attributes = attributes = vars(model)
        self._model = weakref.ref(model, lambda _: attributes.pop(name, None))

    @property
    def __self__(self) -> Any:
        if (model := self._model()) is None:
            override(model := shallow_copy(self._class, self._attributes), self._functions)
        return model

    @property
    def __signature__(self) -> inspect.Signature:
        """diffusers' pipelines pass on only the arguments that they find here."""
        return inspect.signature(getattr(self._class, self._name).__get__(self))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._functions[self._name](self.__self__, *arguments, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        model = self._model()  # None in a shallow copy that has outlived its original
        if model is None:
            model = shallow_copy(self._class, self._attributes)
        return _Method, (model, self._name, self._functions)
