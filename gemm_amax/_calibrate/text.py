"""The text files of `python -m gemm_amax quantize`, as windows of tokens."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

WINDOW = 1024
# The least and the most tokens.
CALIBRATION, SCORE = (2048, 256 * WINDOW), (256, 16 * WINDOW)
# No more of a file is read. Tokens of prose have about four characters.
_CHARACTERS = 8 * (CALIBRATION[1] + SCORE[1])
_JSON_LINES = (".jsonl", ".ndjson", ".json")


def read(path: Path) -> str:
    pieces, size = [], 0
    try:
        with path.open(encoding="utf-8-sig") as file:
            is_json = path.suffix.lower() in _JSON_LINES
            for piece in _records(path, file) if is_json else [file.read(_CHARACTERS)]:
                pieces.append(piece[:_CHARACTERS])
                if (size := size + len(piece)) >= _CHARACTERS:
                    break
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: expected UTF-8 text ({error.reason}). Save it in that encoding") from None
    if "\0" in (text := "\n\n".join(pieces)):
        raise ValueError(f"{path}: expected UTF-8 text, got zero bytes, as UTF-16 and binary files have")
    return text


def _records(path: Path, lines: Iterator[str]) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            yield (
                json.loads(line)["text"].encode().decode()
            )  # which no number and no half of a character passes
        except (ValueError, KeyError, TypeError, AttributeError):
            expected = 'one JSON object with a string as its "text"'
            raise ValueError(
                f"{path}, line {number}: expected {expected}, got {line.strip()[:40]!r}"
            ) from None


def windows(tokenizer: Any, calibration: Path | None, score: Path | None, size: int) -> list[list[Tensor]]:
    """Those to calibrate on, and those to score. Those are the first file's end, if there is no other."""
    seen, unseen = ([] if path is None else _tokens(tokenizer, path) for path in (calibration, score))
    if calibration and (not score or unseen == seen):
        _require(calibration, seen, CALIBRATION[0] + SCORE[0])
        count = min(len(seen) // 9, SCORE[1])
        seen, unseen = seen[:-count], seen[-count:]
    for path, tokens, (least, _) in ((calibration, seen, CALIBRATION), (score, unseen, SCORE)):
        if path:
            _require(path, tokens, least)
    if not unseen:
        return [[], []]
    # A model that was trained with a first token predicts badly without it.
    first = [each for each in tokenizer("a").input_ids[:1] if each == tokenizer.bos_token_id]
    step = size - len(first)
    return [
        [torch.tensor([first + tokens[start : start + step]]) for start in range(0, len(tokens), step)]
        for tokens in (seen[: CALIBRATION[1]], unseen[: SCORE[1]])
    ]


def _tokens(tokenizer: Any, path: Path) -> list[int]:
    return tokenizer(read(path), add_special_tokens=False, verbose=False).input_ids


def _require(path: Path, tokens: list[int], least: int) -> None:
    if len(tokens) < least:
        raise ValueError(f"{path}: has too little text. Expected at least {least} tokens, got {len(tokens)}")
