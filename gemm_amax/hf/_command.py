"""`python -m gemm_amax quantize`: from a dense model to a folder, with a table of what was lost."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoProcessor, PreTrainedTokenizerBase

from gemm_amax._api.capabilities import capabilities
from gemm_amax._calibrate import text
from gemm_amax._calibrate.compare import Comparison, compare_models
from gemm_amax._checkpoint.configs import SECTIONS
from gemm_amax.hf import _classes, _save
from gemm_amax.hf._config import BlockScaledConfig
from gemm_amax.hf._pretrained import from_pretrained
from gemm_amax.nn import choose_formats, quantize_model
from gemm_amax.nn._budget import bits_of, check_budget


def quantize(
    source: str, out: Path, format: str, calibration: Path | None, bits: float | None, score: Path | None
) -> None:
    """The dense model stays on the CPU, and its blocks visit the GPU. What is scored is what was written."""
    if bits is not None:
        check_budget(bits, format)
    device = "cuda" if torch.cuda.is_available() and capabilities().backend else "cpu"
    with _filling(out) as new:
        config, processor = _open(source, has_text=bool(calibration or score))
        longest = getattr(config.get_text_config(), "max_position_embeddings", None) or text.WINDOW
        tokenizer = getattr(processor, "tokenizer", processor)
        windows = text.windows(tokenizer, calibration, score, min(text.WINDOW, longest))
        seen, unseen = ([window.to(device) for window in each] for each in windows)
        model = _quantized(source, config, format, seen, bits, device)
        if not _save.layers_of(model):
            raise ValueError(f"{source}: has no layer that can be quantized")
        processor.save_pretrained(new)
        model.save_pretrained(new)
        del model
    print(f"Wrote {out}" + (f", calibrated on {_count(seen):,} tokens" if seen else ""), flush=True)
    dense, model = _classes.named_by(config).from_pretrained(source), from_pretrained(out, device_map=device)
    print(_table(dense, model, compare_models(dense, model, unseen) if unseen else None))
    if unseen:
        print(f"Scored on {_count(unseen):,} tokens" + (" that calibration did not see" if seen else ""))
    else:
        print("For the loss, give --score FILE")


@contextlib.contextmanager
def _filling(out: Path) -> Iterator[Path]:
    """A folder inside `out`, which marks it as in use. Its files move up at the end, and the config last."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        found = f"one that has {next(out.iterdir()).name}" if out.is_dir() else "a file"
        raise ValueError(f"{out}: is in use. Expected a new or an empty folder, got {found}")
    is_new = not out.exists()
    out.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix="unfinished-", dir=out) as new:
            yield Path(new)
            for file in sorted(Path(new).iterdir(), key=lambda file: file.name == "config.json"):
                file.rename(out / file.name)
    finally:
        if is_new and not any(out.iterdir()):
            out.rmdir()


def _open(source: str, has_text: bool) -> tuple[Any, Any]:
    """The config, and the tokenizer or what holds it."""
    try:
        config = AutoConfig.from_pretrained(source)
    except OSError as error:
        raise OSError(f"{source}: expected a model's folder, or its name on the hub. {error}") from None
    if any(getattr(each, name, None) for each in (config, config.get_text_config()) for name in SECTIONS):
        raise ValueError(f"{source}: is quantized already. Expected a dense model")
    cls = _classes.named_by(config)
    if has_text and (config.is_encoder_decoder or not getattr(cls, "can_generate", lambda: True)()):
        raise ValueError(
            f"{source}: text needs a causal language model, and {cls.__name__} is none. "
            "quantize_model(calibration=…) takes any model's inputs"
        )
    processor = AutoProcessor.from_pretrained(source)
    # With no files, transformers makes some tokenizers from their special tokens alone.
    is_tokenizer = isinstance(processor, PreTrainedTokenizerBase)
    if is_tokenizer and len(processor) <= len(processor.all_special_ids) + 1:
        raise ValueError(f"{source}: has no tokenizer's files")
    return config, processor


def _quantized(
    source: str, config: Any, format: str, seen: list[torch.Tensor], bits: float | None, device: str
) -> Any:
    if not seen:
        request = BlockScaledConfig(format, rounding="mse")
        return from_pretrained(source, quantization_config=request, device_map=device)
    model = _classes.named_by(config).from_pretrained(source)
    formats = format if bits is None else choose_formats(model, seen, bits=bits, format=format)
    return quantize_model(model, formats, calibration=seen)


def _count(windows: list[torch.Tensor]) -> int:
    return sum(each.numel() for each in windows)


def _table(dense: Any, model: Any, found: Comparison | None) -> str:
    weights = [layer._weight(stem) for layer in _save.layers_of(model).values() for stem in layer._BIASES]
    count = sum(each.shape.numel() for each in weights)
    bits = sum(bits_of(each.format) * each.shape.numel() for each in weights) / count
    formats = " + ".join(sorted({each.format for each in weights}, key=bits_of))
    columns = {
        "": [str(dense.dtype).removeprefix("torch."), formats],
        "Bits": [f"{8 * dense.dtype.itemsize:.2f}", f"{bits:.2f}"],
        "Size, MB": [f"{sum(each.nbytes for each in one.parameters()) / 1e6:,.1f}" for one in (dense, model)],
    }
    if found:
        columns["KL"] = ["0", f"{found.kl:.4f}"]
        columns["Perplexity"] = [f"{each:.2f}" for each in (found.reference_perplexity, found.perplexity)]
        columns["Same top token"] = ["100%", f"{found.agreement:.1%}"]
    rows = zip(*([title, *cells] for title, cells in columns.items()), strict=True)
    return "\n".join(f"{name:<20}" + "".join(f"{cell:>16}" for cell in cells) for name, *cells in rows)
