"""PTX and SASS as files that `diff` can compare: the kernel's name and the addresses are left out."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from tools.fingerprint import tree
from tools.fingerprint.cubin import Cubin

_ADDRESS = re.compile(r"^\s*/\*[0-9a-f]+\*/\s*", re.MULTILINE)


def write_sass(cubin: Cubin, stem: Path) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True)
    binary = Path(f"{stem}.cubin")
    binary.write_bytes(cubin.image)
    if not shutil.which("nvdisasm"):
        print(f"{binary} has no listing: nvdisasm (from nvidia-cuda-nvdisasm) is not on the PATH")
        return
    listing = subprocess.run(["nvdisasm", "-c", binary], check=True, capture_output=True, text=True).stdout
    Path(f"{stem}.sass").write_text(_ADDRESS.sub("    ", listing).replace(cubin.symbol, "kernel"))


def write_both(config: tree.KernelConfig, arch: str, stem: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        ptx, image = tree.compile_afresh(config, arch, Path(scratch))
    cubin = Cubin(image)
    write_sass(cubin, stem)
    Path(f"{stem}.ptx").write_text(ptx.replace(cubin.symbol, "kernel"))
