"""Replacing some of a folder's files together. They are written apart, and then moved:

    1. old/config.json      a copy of the folder's
    2. config.json          becomes a note that is no JSON, on which every reader raises
    3. old/*                the files that are replaced or obsolete
    4. arrivals.json        the names of the new files
    5. new/* -> the folder  config.json last, which completes the save

Until then `_undo` brings the old files back, from whatever is on the disk. So it also serves the next save,
if the process was killed.
"""

import contextlib
import json
import os
import shutil
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

CONFIG = "config.json"
_STAGE = ".gemm-amax-saving"
_NOTE = (
    "A save into this folder was killed as it moved its files. Save again, or move the files of "
    f"{_STAGE}/old back here to have the earlier model.\n"
)


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """An empty folder to write into. Unless `commit` completes, `folder` is left as it was."""
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        _clear(folder)
        try:
            (new := folder / _STAGE / "new").mkdir(parents=True)
            yield new
        finally:
            _clear(folder)


def commit(folder: Path, obsolete: Collection[str]) -> None:
    """Move in what was written, which includes a config.json, and remove the `obsolete` files."""
    stage = folder / _STAGE
    new, old = stage / "new", stage / "old"
    arrivals = sorted(file.name for file in new.iterdir() if file.name != CONFIG)
    for file in new.iterdir():
        _flush(file)
    old.mkdir(exist_ok=True)
    if os.path.lexists(folder / CONFIG):
        os.replace(shutil.copy2(folder / CONFIG, stage / "copy", follow_symlinks=False), old / CONFIG)
    _write(stage, folder / CONFIG, _NOTE)
    for name in sorted({*obsolete, *arrivals}):
        if (file := folder / name).is_dir():
            raise IsADirectoryError(f"{file}: is a folder, where the model has a file")
        if os.path.lexists(file):
            os.replace(file, old / name)
    _write(stage, stage / "arrivals.json", json.dumps(arrivals))
    for name in (*arrivals, CONFIG):
        os.replace(new / name, folder / name)


def _clear(folder: Path) -> None:
    if (stage := folder / _STAGE).exists():
        if (config := folder / CONFIG).is_file() and config.read_bytes() == _NOTE.encode():
            _undo(folder, stage)
        shutil.rmtree(stage, ignore_errors=True)  # NFS keeps a file for as long as it is mapped


def _undo(folder: Path, stage: Path) -> None:
    if (arrivals := stage / "arrivals.json").exists():
        for name in json.loads(arrivals.read_text()):
            (folder / name).unlink(missing_ok=True)
        arrivals.unlink()
    for file in sorted((stage / "old").glob("[!.]*")):
        if file.name != CONFIG:
            os.replace(file, folder / file.name)
    if os.path.lexists(config := stage / "old" / CONFIG):
        os.replace(config, folder / CONFIG)
    else:
        (folder / CONFIG).unlink()


def _write(stage: Path, file: Path, text: str) -> None:
    (draft := stage / "draft").write_bytes(text.encode())
    _flush(draft)
    os.replace(draft, file)


def _flush(file: Path) -> None:
    """Or a loss of power could leave the new name with no content."""
    if file.is_file():
        with file.open("ab") as handle:
            os.fsync(handle.fileno())


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Processes that save into one folder take turns, where its file system has such locks."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
