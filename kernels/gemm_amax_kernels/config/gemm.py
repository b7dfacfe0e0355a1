"""A GEMM kernel is a main loop, a scheduler and an epilogue. A subclass adds the main loop's options."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar

from gemm_amax_kernels.config.schedulers import Scheduler


class Epilogue(Enum):
    PLAIN = auto()  # scales, bias and amax, for a batch
    FUSED = auto()  # also an activation or a gate, and a block-scaled C


# Those that are built, with the start of their kernels' names.
COMBINATIONS = {
    ("gemv", Scheduler.SLICED_K, Epilogue.PLAIN): "gemv",
    ("gemv", Scheduler.SORTED, Epilogue.FUSED): "grouped_gemv",
    ("gemv", Scheduler.CHOSEN, Epilogue.FUSED): "chosen_gemv",
    ("narrow", Scheduler.SPLIT_K, Epilogue.PLAIN): "narrow",
    ("narrow", Scheduler.GROUPED, Epilogue.FUSED): "grouped_narrow",
    ("wide", Scheduler.STREAM_K, Epilogue.PLAIN): "wide",
    ("wide", Scheduler.STREAM_K, Epilogue.FUSED): "fused_wide",
    ("wide", Scheduler.GROUPED, Epilogue.FUSED): "grouped_wide",
    ("dense", Scheduler.STATIC, Epilogue.PLAIN): "dense",
    ("dense", Scheduler.STATIC, Epilogue.FUSED): "fused_dense",
    ("scaled", Scheduler.STATIC_STREAM_K, Epilogue.PLAIN): "scaled",
    ("scaled", Scheduler.STATIC_STREAM_K, Epilogue.FUSED): "fused_scaled",
    ("scaled", Scheduler.STATIC_GROUPED, Epilogue.FUSED): "grouped_scaled",
    ("sm120", Scheduler.STATIC, Epilogue.PLAIN): "sm120",
    ("sm120", Scheduler.STATIC_GROUPED, Epilogue.FUSED): "grouped_sm120",
    ("tcgen05", Scheduler.STATIC, Epilogue.PLAIN): "tcgen05",
    ("tcgen05", Scheduler.SPLIT_K, Epilogue.PLAIN): "swapped_tcgen05",
    ("tcgen05", Scheduler.STATIC_GROUPED, Epilogue.FUSED): "grouped_tcgen05",
}


@dataclass(frozen=True, kw_only=True)
class GemmConfig:
    """Every GEMM is launched with `(a, b, finish, sizes, work)`, where `work` is its scheduler's."""

    scheduler: Scheduler
    epilogue: Epilogue = Epilogue.PLAIN

    mainloop: ClassVar[str]

    def __post_init__(self) -> None:
        if (self.mainloop, self.scheduler, self.epilogue) not in COMBINATIONS:
            raise ValueError(
                f"the {self.mainloop} kernel is not built with {self.scheduler} and {self.epilogue}"
            )

    @property
    def module(self) -> str:
        return f"gemm_amax_kernels.gemm.{self.mainloop}"

    @property
    def options(self) -> str:
        """The main loop's, as a part of a name."""
        raise NotImplementedError

    @property
    def name(self) -> str:
        return f"{COMBINATIONS[self.mainloop, self.scheduler, self.epilogue]}_{self.options}"

    @property
    def argument_types(self) -> dict[str, type]:
        return {"work": self.scheduler.value}

    @property
    def is_grouped(self) -> bool:
        return self.scheduler in (Scheduler.GROUPED, Scheduler.STATIC_GROUPED)

    @property
    def is_fused(self) -> bool:
        return self.epilogue is Epilogue.FUSED

    @property
    def producers_come_first(self) -> bool:
        """In the code. What lies past a fused epilogue would be slow to start: see `epilogue.cases`."""
        return self.is_fused
