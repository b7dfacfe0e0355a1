"""The life cycle of an operator: check, compile, execute."""

from abc import ABC, abstractmethod
from typing import Any


class APIBase(ABC):
    """An operator built from sample tensors, of which it keeps only descriptions.

    ValueError means a bad argument, NotImplementedError a valid one that no kernel serves, and
    RuntimeError the environment.
    """

    _supported = False
    _compiled = False

    def check_support(self) -> bool:
        """Return True or raise. The arguments are checked first and the device last."""
        if not self._supported:
            self._check()
            self._supported = True
        return True

    def compile(self, current_stream: Any = None) -> None:
        """Load the kernels, building those that the cache lacks. Nothing runs on `current_stream`."""
        self.check_support()
        if not self._compiled:
            self._compile()
            self._compiled = True

    @abstractmethod
    def execute(self, *args: Any, **kwargs: Any) -> None:
        """Run on the given tensors, after `_require_compiled(skip_compile)`."""

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        """`execute`, compiling first if need be."""
        self.compile()
        self.execute(*args, **kwargs)

    def _require_compiled(self, skip_compile: bool) -> None:
        if not (self._compiled or skip_compile):
            raise RuntimeError(
                f"{type(self).__name__} is not compiled: call compile() first, or pass skip_compile=True"
            )
        self.compile()

    @abstractmethod
    def _check(self) -> None: ...

    @abstractmethod
    def _compile(self) -> None: ...
