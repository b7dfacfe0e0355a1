"""Taking all batches through one block before any goes through the next.

Only the model's own code knows what each block is given: its mask, its positions, an encoder's output. So
that code runs from the start for every block. The blocks that a batch has passed answer from memory, and the
next one stops it. Of a stack, only the latest answer is kept, and the others become NaN. If the model uses
one of those, as it does for a skip connection, the NaN shows, and they are computed again and kept.
"""

import contextlib
import itertools
from collections.abc import Callable, Generator, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from api_base import torch_compat
from gemm_amax._calibrate import blocks
from gemm_amax._calibrate.batches import Batch, home, moved


class _Call(NamedTuple):
    block: nn.Module
    args: Any
    kwargs: dict[str, Any]


class _Answer(NamedTuple):
    output: Any
    added: dict[
        str, dict[Any, Any]
    ]  # to mappings among its keywords, where some models share keys and values
    is_forgotten: bool = False


class _Stop(BaseException):
    """No `except Exception` of the model's catches it."""


class _Run:
    """One batch on its way. `waiting` is its next call of a block, or None at the end."""

    def __init__(self, model: nn.Module, stacks: blocks.Stacks, batch: Batch) -> None:
        self._model, self._stacks, self.batch = model, stacks, batch
        self._passed = 0
        self._answers: dict[int, _Answer] = {}  # by the number of the call
        self._latest: dict[nn.Module, int] = {}  # by stack
        self.waiting: _Call | None = None

    def advance(self) -> None:
        if any(answer.is_forgotten for answer in self._answers.values()):
            with contextlib.suppress(RuntimeError):  # from writing to a forgotten answer
                self._replay()
                if not any(each.isnan().any() for each in _tensors(self.waiting)):
                    return
            self._answers = {number: each for number, each in self._answers.items() if not each.is_forgotten}
        self._replay()

    def pass_block(self, origin: torch.device) -> None:
        """The block is on its visit, and `origin` is where it came from."""
        assert self.waiting
        call, self.waiting = self.waiting, None
        answer = _answer(call.block.forward, call, origin)
        if (stack := self._stacks[call.block]) is not None:
            if (previous := self._latest.get(stack)) is not None:
                self._answers[previous] = _forgotten(self._answers[previous])
            self._answers[self._passed], self._latest[stack] = answer, self._passed
        self._passed += 1

    def _replay(self) -> None:
        numbers, self.waiting = itertools.count(), None

        def reply(block: nn.Module, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            if (number := next(numbers)) == self._passed:
                self.waiting = _Call(block, args, kwargs)
                raise _Stop
            if (answer := self._answers.get(number)) is None:
                origin = home(block)
                with blocks.visiting(block, self.batch.device):
                    answer = _answer(forward, _Call(block, args, kwargs), origin)
                if self._stacks[block] is not None:  # a lone layer is quick, and a head's output is huge
                    self._answers[number] = answer
            for key, entries in answer.added.items():
                kwargs[key].update(entries)
            return answer.output if answer.is_forgotten else moved(answer.output, None, copy=True)

        with blocks.intercepted(self._stacks, reply), contextlib.suppress(_Stop):
            self.batch.run(self._model)


def _tensors(tree: Any) -> list[Tensor]:
    return [each for each in torch_compat.tree_leaves(tree) if isinstance(each, Tensor)]


def _answer(forward: Any, call: _Call, origin: torch.device) -> _Answer:
    args, kwargs = moved((call.args, call.kwargs), home(call.block))
    before = {key: dict(value) for key, value in kwargs.items() if isinstance(value, MutableMapping)}
    output = moved(forward(*args, **kwargs), origin)
    added = {
        key: {name: each for name, each in kwargs[key].items() if each is not old.get(name)}
        for key, old in before.items()
    }
    return _Answer(output, added)


def _forgotten(answer: _Answer) -> _Answer:
    def blank(tensor: Tensor) -> Tensor:
        return tensor.new_full((), torch.nan).expand(tensor.shape) if tensor.is_floating_point() else tensor

    return _Answer(torch_compat.tree_map_only(Tensor, blank, answer.output), answer.added, True)


def walk(
    model: nn.Module,
    stacks: blocks.Stacks,
    batches: list[Batch],
    watching: Callable[[nn.Module, Batch], contextlib.AbstractContextManager[None]],
) -> Generator[nn.Module, None, None]:
    """Each block that a batch reaches, still on its visit, after its calls have run under `watching`."""
    moving = runs = [_Run(model, stacks, batch) for batch in batches]
    while True:
        for run in moving:
            run.advance()
        awaited = {run.waiting.block for run in runs if run.waiting}
        if (block := next((each for each in stacks if each in awaited), None)) is None:
            return
        moving, origin = [run for run in runs if run.waiting and run.waiting.block is block], home(block)
        with blocks.visiting(block, batches[0].device):
            for run in moving:
                with watching(block, run.batch):
                    run.pass_block(origin)
            yield block
