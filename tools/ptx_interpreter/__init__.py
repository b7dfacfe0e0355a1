"""Runs Hopper and Blackwell PTX on the CPU, a warp at a time, and refuses what the ISA leaves undefined.

    runtime       stands in for the CUDA runtime under a real host launcher
    launch        checks a launch, then schedules warps and asynchronous work at random
    parser, warp  the program, and the threads that walk through it
    instructions  what each instruction does
    machine       CTAs, clusters and their three memories
    ordering      who has synchronised with whom, which finds races whatever the schedule
    overlap       which global memory a launch that starts early may read before it waits

It does not model time, the rounding inside one MMA, the scopes of fences and barriers, races between the
lanes of a warp, or a launch's own races in global memory. Clusters run one after another.
"""

from tools.ptx_interpreter.faults import Fault, Kind, Relaxed
from tools.ptx_interpreter.launch import Launch, Trace, run
from tools.ptx_interpreter.memory import GlobalMemory
from tools.ptx_interpreter.parser import parse

__all__ = ["Fault", "GlobalMemory", "Kind", "Launch", "Relaxed", "Trace", "parse", "run"]
