"""`python -m gemm_amax build` and `python -m gemm_amax info`."""

import argparse
import sys
from collections.abc import Sequence

import torch

from api_base import cache
from gemm_amax import __version__, _build, capabilities
from gemm_amax._build import ARCHS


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


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m gemm_amax")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the device, what it supports, and the kernel cache")
    build = commands.add_parser("build", help="compile every kernel into the cache; needs no GPU")
    build.add_argument(
        "--arch", choices=ARCHS, nargs="+", action="extend", help="default: this machine's GPU"
    )
    arguments = parser.parse_args(argv)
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
