"""`python -m gemm_amax build`, `check`, `info` and `quantize`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from api_base import cache
from gemm_amax import __version__, _build, capabilities
from gemm_amax._build import ARCHS
from gemm_amax._check import report
from gemm_amax_kernels.config.formats import FORMATS


def _info() -> None:
    found = capabilities()
    rows = {
        "gemm-amax": __version__,
        "device": found.device,
        "architecture": found.architecture,
        "back end": found.backend or "none",
        **found.formats,
        "torch": torch.__version__,
        "compiler": f"{cache.COMPILER} {cache.compiler_version() or 'is not installed'}",
        "cache": cache.folder(),
    }
    for arch in ARCHS:
        total = len(_build.all_kernels(arch))
        rows[arch] = f"{total - len(_build.missing_kernels(arch, cache.folder()))} of {total} kernels built"
    for label, value in rows.items():
        print(f"{label:<14}{value}")


def _check(seconds: float) -> None:
    _info()
    device = (
        torch.device("cuda", torch.cuda.current_device())
        if torch.cuda.is_available()
        else torch.device("cpu")
    )
    print("\nOn a GPU, times are from CUDA graphs, with K = 8192 and nothing left in L2.\n", flush=True)
    try:
        faults = report.check(device, seconds)
    except RuntimeError as error:
        sys.exit(f"error: {error}")
    if faults:
        sys.exit(f"\n{faults} check(s) failed. Please paste this whole report into a bug.")
    print("\nEvery route gave the right results.")


def _add_quantize(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a transformers model's folder, or its name on the hub"
    )
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or an empty folder")
    parser.add_argument("--format", choices=FORMATS, default="nvfp4", help="default: nvfp4")
    text = 'UTF-8 text, or JSON Lines (.jsonl) with a "text" field'
    parser.add_argument("--calibration", metavar="FILE", type=Path, help=f"{text}, to round the weights by")
    parser.add_argument("--bits", type=float, help="mean bits for each weight; the most sensitive get mxfp8")
    parser.add_argument(
        "--score",
        metavar="FILE",
        type=Path,
        help="text to measure the loss on (default: the calibration's end, kept apart)",
    )


def _quantize(given: argparse.Namespace) -> None:
    try:
        from gemm_amax.hf import _command

        _command.quantize(given.model, given.out, given.format, given.calibration, given.bits, given.score)
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m gemm_amax")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the device, what it supports, and the kernel cache")
    build = commands.add_parser("build", help="compile every kernel into the cache; needs no GPU")
    build.add_argument(
        "--arch", choices=ARCHS, nargs="+", action="extend", help="default: this machine's GPU"
    )
    check = commands.add_parser("check", help="run and time every route of this device; takes some minutes")
    check.add_argument(
        "--time-limit",
        type=float,
        default=60,
        metavar="SECONDS",
        help="for a case and its compiling (default: 60)",
    )
    quantize = commands.add_parser("quantize", help="write a quantized copy of a model, and measure its loss")
    _add_quantize(quantize)
    arguments = parser.parse_args(argv)
    if arguments.command == "quantize":
        if arguments.bits is not None and not arguments.calibration:
            quantize.error("--bits needs --calibration, on which the layers' sensitivity is measured")
        return _quantize(arguments)
    if arguments.command == "check":
        if not 0 < arguments.time_limit <= 86400:
            check.error("--time-limit must be above 0, and at most a day")
        return _check(arguments.time_limit)
    if arguments.command == "info":
        return _info()
    archs = list(dict.fromkeys(arguments.arch or [capabilities().architecture]))
    if not set(archs) <= set(ARCHS):
        build.error(f"this machine has no supported GPU, so name one with --arch: {', '.join(ARCHS)}")
    try:
        built = _build.build(archs, cache.folder())
    except (OSError, RuntimeError) as error:
        sys.exit(f"error: {error}")
    print(f"{cache.folder()} holds every kernel for {' and '.join(archs)} ({built} newly built)")


if __name__ == "__main__":
    main()
