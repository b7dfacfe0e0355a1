"""From PTX text to kernels whose names are resolved: registers to slots, labels to positions."""

import functools
import re
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tools.ptx_interpreter.faults import Fault, Kind, Line, require

# These take the first slots of every kernel, and each warp fills them in when it starts.
SPECIAL_REGISTERS = (
    *(
        f"%{name}.{axis}"
        for name in ("tid", "ntid", "ctaid", "nctaid", "clusterid", "nclusterid")
        for axis in "xyz"
    ),
    *(f"%cluster_{name}.{axis}" for name in ("ctaid", "nctaid") for axis in "xyz"),
    *("%cluster_ctarank", "%cluster_nctarank", "%laneid", "dynamic shared memory"),
)
TARGETS = ("sm_90a", "sm_100a", "sm_103a", "sm_120a", "sm_121a")

_ENTRY = re.compile(r"(?:\.visible\s+)?\.entry\s+(\w+)\s*\((.*?)\)(.*?)\{", re.S)
_HEADER = re.compile(
    r"\s*(?:\.version \S+|\.target (?P<target>\w+)|\.address_size 64"
    r"|\.extern \.shared \.align \d+ \.b8 (?P<shared>\w+)\[\];)"
)
_PARAMETER = re.compile(
    r"\.param (?:\.align (\d+) )?\.[busf](\d+) (?:\.ptr (?:\.global )?\.align \d+ )?(\w+)(?:\[(\d+)\])?"
)
_DIRECTIVE = re.compile(r"\.(reqntid|maxntid|minnctapersm|maxnreg) ([\d, ]+)")
_STATEMENT = re.compile(r"\s*([{}]|[\w$]+:(?!:)|[^;]+;)")
_INSTRUCTION = re.compile(r"(?:@(\S+) )?([\w.:]+) ?(.*)")
_OPERAND = re.compile(r"\[.*?\]|\{.*?\}|[^,\s][^,]*")


class Register(NamedTuple):
    slot: int
    bits: int  # 1 for a predicate


class Negated(NamedTuple):
    predicate: Register


class Label(NamedTuple):
    position: int


class Address(NamedTuple):
    base: Register | int
    offset: int
    coordinates: list[Any]  # inside a tensor map


class Parameter(NamedTuple):
    offset: int
    size: int


@dataclass
class Instruction:
    """An operand is one of the classes above, an int, a list for `{a, b}` and `a|b`, or None for `_`."""

    line: Line
    opcode: str
    guard: Register | Negated | None
    operands: list[Any]


@dataclass(eq=False)
class Kernel:
    name: str
    parameters: dict[str, Parameter]
    directives: dict[str, tuple[int, ...]]
    register_bits: list[int] = field(default_factory=lambda: [32] * len(SPECIAL_REGISTERS))
    code: list[Instruction] = field(default_factory=list)


def _unknown(what: str) -> Fault:
    return Fault(Kind.UNKNOWN, what.strip()[:100])


def _operand(text: str, names: ChainMap[str, Any]) -> Any:
    text = text.strip()
    if text in names:
        return names[text]
    if text.startswith("["):
        place, _, coordinates = text[1:-1].partition(",")
        base, _, offset = place.partition("+")
        inside = _operand(coordinates, names) if coordinates else []
        return Address(_operand(base, names), _operand(offset or "0", names), inside)
    if text.startswith("{") or "|" in text:
        return [_operand(part, names) for part in re.split("[,|]", text.strip("{}"))]
    if text.startswith("!"):
        return Negated(_operand(text[1:], names))
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}", text):
        return int(text[2:], 16)
    if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|0|[1-9]\d*)U?", text):
        return int(text.removesuffix("U"), 0)
    raise _unknown(f"the operand {text}")


def _declare(statement: str, kernel: Kernel, names: ChainMap[str, Any]) -> None:
    match = re.fullmatch(r"\.reg \.(?:pred|[busf](8|16|32|64)) (.+)", statement)
    if not match:
        raise _unknown(statement)
    for declared in match[2].replace(" ", "").split(","):
        stem, _, count = declared.rstrip(">").partition("<")
        for name in [f"{stem}{i}" for i in range(int(count))] if count else [stem]:
            names[name] = Register(len(kernel.register_bits), int(match[1] or 1))
            kernel.register_bits.append(int(match[1] or 1))


def _statements(text: str, position: int) -> Iterator[tuple[Line, int]]:
    """Each statement from `position` on, and where it ends."""
    number, counted = 1, 0
    while match := _STATEMENT.match(text, position):
        number += text.count("\n", counted, match.start(1))
        counted, position = match.start(1), match.end()
        yield Line(number, " ".join(match[1].removesuffix(";").split())), position
    raise _unknown("a kernel without an end")


def _parse_body(text: str, position: int, kernel: Kernel, names: ChainMap[str, Any]) -> int:
    """Fill in `kernel`, and return where its text ends. Every pair of braces is a scope for names."""
    scopes = [names.new_child()]
    found: list[tuple[Line, ChainMap[str, Any]]] = []
    statements = _statements(text, position)
    while scopes:
        line, position = next(statements)
        if line.text == "{":
            scopes.append(scopes[-1].new_child())
        elif line.text == "}":
            scopes.pop()
        elif line.text.endswith(":"):
            scopes[-1][line.text[:-1]] = Label(len(found))
        elif line.text.startswith(".reg"):
            _declare(line.text, kernel, scopes[-1])
        elif not line.text.startswith(".pragma"):
            found.append((line, scopes[-1]))
    kernel.code = [_instruction(line, scope) for line, scope in found]
    return position


def _instruction(line: Line, names: ChainMap[str, Any]) -> Instruction:
    try:
        if not (match := _INSTRUCTION.fullmatch(line.text)):
            raise _unknown(line.text)
        guard = _operand(match[1], names) if match[1] else None
        return Instruction(line, match[2], guard, [_operand(o, names) for o in _OPERAND.findall(match[3])])
    except Fault as fault:
        raise fault.at(line) from None


def _parameters(text: str) -> dict[str, Parameter]:
    parameters, end = {}, 0
    for declaration in filter(str.strip, text.split(",")):
        if not (match := _PARAMETER.fullmatch(" ".join(declaration.split()))):
            raise _unknown(declaration)
        alignment, bits, name, count = match.groups()
        offset = end + -end % int(alignment or int(bits) // 8)
        parameters[name] = Parameter(offset, int(bits) // 8 * int(count or 1))
        end = sum(parameters[name])
    return parameters


def _directives(text: str) -> dict[str, tuple[int, ...]]:
    if rest := _DIRECTIVE.sub("", text).strip():
        raise _unknown(rest)
    return {name: tuple(map(int, values.split(","))) for name, values in _DIRECTIVE.findall(text)}


@functools.lru_cache(64)
def parse(text: str) -> dict[str, Kernel]:
    text = re.sub(r"//.*", "", text).rstrip()
    names: dict[str, Any] = {name: Register(slot, 32) for slot, name in enumerate(SPECIAL_REGISTERS)}
    names["_"] = None
    kernels, position = {}, 0
    while position < len(text):
        if header := _HEADER.match(text, position):
            require(header["target"] in (None, *TARGETS), f"the target {header['target']}", Kind.UNKNOWN)
            if header["shared"]:
                names[header["shared"]] = names["dynamic shared memory"]
            position = header.end()
        elif entry := _ENTRY.match(text, len(text) - len(text[position:].lstrip())):
            kernel = kernels[entry[1]] = Kernel(entry[1], _parameters(entry[2]), _directives(entry[3]))
            offsets = {name: parameter.offset for name, parameter in kernel.parameters.items()}
            position = _parse_body(text, entry.end(), kernel, ChainMap(offsets, names))
        else:
            raise _unknown(text[position:])
    return kernels
