"""What a launch that starts early may do before `griddepcontrol.wait`."""

from tools.ptx_interpreter.faults import Kind, require

_EVERYTHING = (0, 1 << 64)


class Overlap:
    """Follows launches that have nothing between them. Whatever came before the first may write anywhere."""

    def __init__(self) -> None:
        self._unfinished = {_EVERYTHING}  # what the launches that may still be running write
        self._written: set[tuple[int, int]] = set()
        self._has_waited = self._lets_start_first = False

    def begin_launch(self, starts_early: bool) -> None:
        self._written, self._has_waited, self._lets_start_first = set(), not starts_early, False

    def wait(self) -> None:
        self._has_waited = True

    def let_start(self, has_waited: bool) -> None:
        self._lets_start_first |= not has_waited

    def touch(self, start: int, stop: int, is_write: bool, has_waited: bool) -> None:
        is_safe = has_waited or not (is_write or any(a < stop and start < b for a, b in self._unfinished))
        detail = "global memory that an earlier launch may still use is touched before griddepcontrol.wait"
        require(is_safe, detail, Kind.RACE)
        if is_write:
            self._written.add((start, stop))

    def end_launch(self) -> None:
        """The next launch can overtake the earlier ones too, unless this one holds it back."""
        holds_back = self._has_waited and not self._lets_start_first
        self._unfinished = self._written if holds_back else self._unfinished | self._written
