"""What files of ours tell about a model, and its config cannot."""

import contextlib
from pathlib import Path
from typing import Any

from gemm_amax._checkpoint import stored
from gemm_amax._checkpoint.files import Safetensors
from gemm_amax._checkpoint.settings import GLOBAL_SCALES
from gemm_amax.hf import _options


class Saved:
    """From the files' headers alone."""

    def __init__(self, files: list[str]) -> None:
        with contextlib.ExitStack() as stack:
            tensors = Safetensors([Path(file) for file in files if file.endswith(".safetensors")], stack)
            self._fields = {field for fields in tensors.metadata.values() for field in fields}
            self._stems = {key.removesuffix(stored.HEADER) for key in tensors if key.endswith(stored.HEADER)}

    @property
    def is_dense(self) -> bool:
        """Whether we saved it, and in neither form, since all its weights had been expanded."""
        return _options.KEY in self._fields and GLOBAL_SCALES not in self._fields and not self._stems

    def untie(self, model: Any) -> None:
        """A layer is tied to nothing. T5's config says otherwise whatever it is told, as flan-t5 shows."""
        for name in self._stems:
            model.all_tied_weights_keys.pop(name, None)
