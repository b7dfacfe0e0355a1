"""What the user asks of us, under "gemm_amax" in vLLM's `--additional-config`.

That is where plugins keep their settings, and vLLM's cache of compiled models is keyed on it.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vllm import envs
from vllm.config import get_current_vllm_config

from api_base import checks
from gemm_amax._api.arguments import PRECISIONS
from gemm_amax._core.formats import PARTNERS
from gemm_amax.vllm._entry import NAME, logger
from gemm_amax_kernels.config.formats import FORMATS

ORIGIN = f"--additional-config.{NAME}"


class Settings(NamedTuple):
    format: str | None = None  # that a dense checkpoint is quantized to
    ignore: Sequence[str] = ()  # the layers that then stay dense
    activations: str | None = None
    precision: str = "exact"

    def for_weights(self, *formats: str) -> "Settings":
        """A checkpoint may mix formats, and no format of activations goes with them all."""
        unfit = [format for format in formats if self.activations not in (None, *PARTNERS[format])]
        if not unfit:
            return self
        message = "Layers with %s weights take their input as it is: %s activations do not go with those."
        logger.warning_once(message, unfit[0], self.activations)
        return self._replace(activations=None)


def current() -> Settings:
    """While vLLM builds a model."""
    additional = get_current_vllm_config().additional_config
    given = additional.get(NAME, {}) if isinstance(additional, Mapping) else {}
    checks.require(isinstance(given, Mapping), ORIGIN, "an object", repr(given))
    for key in given:
        checks.one_of(ORIGIN, key, Settings._fields, "a setting that is ")
    format, ignore, activations, precision = settings = Settings(**given)
    checks.one_of(f"{ORIGIN}.format", format, (None, *FORMATS))
    checks.one_of(f"{ORIGIN}.activations", activations, (None, *(PARTNERS[format] if format else FORMATS)))
    checks.one_of(f"{ORIGIN}.precision", precision, PRECISIONS)
    are_names = isinstance(ignore, list | tuple) and all(isinstance(name, str) for name in ignore)
    checks.require(are_names, f"{ORIGIN}.ignore", "a list of names", repr(ignore))
    if not envs.VLLM_BATCH_INVARIANT:
        return settings
    checks.require(
        precision != "fast", "VLLM_BATCH_INVARIANT", "no precision that depends on the batch", '"fast"'
    )
    return settings._replace(precision="invariant")
