"""Ways to plant a fault in PTX. An edit takes the text and returns another."""

import re

import pytest

WAIT = r"mbarrier\.try_wait\S* (\w+), \[(%r\d+)\], [^;]*;"


def editing(edit, marker="tcgen05.mma"):
    """For the kernels with this instruction only."""

    def checked_edit(ptx):
        if marker not in ptx:
            return ptx
        edited = edit(ptx)
        if edited == ptx:
            pytest.fail("the edit no longer applies")
        return edited

    return checked_edit


def splice(ptx, match, text):
    return ptx[: match.start()] + text + ptx[match.end() :]


def waits_before(ptx, instruction):
    """The mbarrier waits above the first such instruction, the nearest first."""
    return list(re.finditer(WAIT, ptx[: ptx.index(instruction)]))[::-1]


def drop_wait(before, skip=0):
    def edit(ptx):
        wait = waits_before(ptx, before)[skip]
        return splice(ptx, wait, f"mov.pred {wait[1]}, 1;")

    return edit


def drop(instruction, which=None):
    """Every such instruction, or the one of this index."""
    pattern = re.escape(instruction) + "[^;]*;"

    def edit(ptx):
        if which is None:
            return re.sub(pattern, "", ptx)
        return splice(ptx, list(re.finditer(pattern, ptx))[which], "")

    return edit


def replace(pattern, replacement):
    return lambda ptx: re.sub(pattern, replacement, ptx)
