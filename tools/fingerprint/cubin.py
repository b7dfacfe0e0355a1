"""The facts in a cubin of one kernel. None of them but `symbol` depends on a name."""

import hashlib
import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

_HEADER = re.compile(rb"\x7fELF.{14}\xbe\x00", re.DOTALL)  # of an ELF file whose machine is EM_CUDA
_INSTRUCTION_BYTES = 16
_NO_BITS = 8  # the type of a section that has a size and no content
_SIZED = 4  # the format of a record in .nv.info that has a length. The others have a value in its place.
_FRAME_SIZE, _PARAMETER, _REGISTERS = 0x11, 0x17, 0x2F  # EIATTR_FRAME_SIZE, _KPARAM_INFO and _REGCOUNT
# Instructions, the tables that they read, and their relocations. Bank 0 is only room for the parameters.
_CODE = re.compile(r"(\.rela)?(\.text\.|\.nv\.constant[1-9]|\.nv\.global\.init)")


class Section(NamedTuple):
    name: str
    size: int
    content: bytes


def _digest(parts: list[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def _records(info: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(info):
        format, attribute, length = struct.unpack_from("<BBH", info, at)
        at += 4
        if format == _SIZED:
            yield attribute, info[at : at + length]
            at += length


class Cubin:
    def __init__(self, file: bytes) -> None:
        """`file` is a cubin, or a library with one inside."""
        (start,) = (match.start() for match in _HEADER.finditer(file))
        image = file[start:]
        segments, table, segment_bytes, segment_count, entry_bytes, count, names = struct.unpack_from(
            "<QQ6xHHHHH", image, 32
        )
        self.image = image[: max(segments + segment_bytes * segment_count, table + entry_bytes * count)]
        entries = [struct.unpack_from("<II16xQQ", image, table + entry_bytes * i) for i in range(count)]
        self._sections = []
        for name, kind, offset, size in entries:
            at = entries[names][2] + name
            content = b"" if kind == _NO_BITS else image[offset : offset + size]
            self._sections.append(Section(image[at : image.index(0, at)].decode(), size, content))
        (self._text,) = (each for each in self._sections if each.name.startswith(".text."))
        self.symbol = self._text.name.removeprefix(".text.")

    def _section(self, name: str) -> Section:
        return next((each for each in self._sections if each.name == name), Section(name, 0, b""))

    def _most(self, attribute: int) -> int:
        """Among the kernel and the functions that it calls."""
        records = _records(self._section(".nv.info").content)
        return max(struct.unpack("<4xI", value)[0] for kind, value in records if kind == attribute)

    def parameter_sizes(self) -> list[int]:
        records = _records(self._section(f".nv.info.{self.symbol}").content)
        fields = sorted(struct.unpack("<4xH2xI", value) for kind, value in records if kind == _PARAMETER)
        return [flags >> 18 for _, flags in fields]

    def facts(self) -> dict[str, Any]:
        """`attributes` covers what the driver is told: launch bounds, barriers and the parameters' layout."""
        return {
            "code": _digest([each.content for each in self._sections if _CODE.match(each.name)]),
            "instructions": self._text.size // _INSTRUCTION_BYTES,
            "registers": self._most(_REGISTERS),
            "spilled_bytes": self._most(_FRAME_SIZE),
            "static_shared_bytes": self._section(f".nv.shared.{self.symbol}").size,
            "attributes": _digest([self._section(f".nv.info.{self.symbol}").content]),
        }
