"""The operator classes."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from api_base import APIBase, checks, device, streams, tensors
from gemm_amax import _backends, _validation
from gemm_amax._backends.interface import Launch
from gemm_amax._validation import NAMES

_SHAPES_PER_OPERATOR = 256


class _Plan(NamedTuple):
    launch: Launch
    check_addresses: Callable[[Sequence[torch.Tensor]], None]


class _Operator(APIBase):
    """C[m,n,l] = Σₖ (A[m,k,l]·SFA[m,k/v,l]) · (B[n,k,l]·SFB[n,k/v,l]), and amax = max|C|."""

    _archs: ClassVar[Collection[str]]
    _advice: ClassVar[str] = "GemmAmax runs on Hopper, on Blackwell and on the CPU."

    def __init__(
        self,
        sample_a: torch.Tensor,
        sample_b: torch.Tensor,
        sample_sfa: torch.Tensor,
        sample_sfb: torch.Tensor,
        sample_c: torch.Tensor,
        sample_amax: torch.Tensor,
        acc_dtype: torch.dtype = torch.float32,
        mma_tiler_mn: tuple[int, int] | None = None,
        cluster_shape_mn: tuple[int, int] | None = None,
        sf_vec_size: int = 32,
        *,
        dlpack: bool | None = None,
    ) -> None:
        self._acc_dtype, self._sf_vec_size, self._dlpack = acc_dtype, sf_vec_size, dlpack
        self._tile, self._cluster = mma_tiler_mn, cluster_shape_mn
        self._plan_for = functools.lru_cache(_SHAPES_PER_OPERATOR)(self._make_plan)
        # The samples are not kept, so what is wrong with them must be noted now for check_support.
        samples = (sample_a, sample_b, sample_sfa, sample_sfb, sample_c, sample_amax)
        self._complaint = None
        try:
            self._samples = tuple(
                tensors.describe_sample(*named) for named in zip(NAMES, samples, strict=True)
            )
            _validation.check_addresses([sample for sample in samples if isinstance(sample, torch.Tensor)])
        except ValueError as error:
            self._complaint = str(error)

    def _check(self) -> None:
        if self._complaint:
            raise ValueError(self._complaint)
        self._problem = _validation.check_problem(self._samples, self._acc_dtype, self._sf_vec_size)
        self._tiling = _validation.check_tiling(self._tile, self._cluster)
        checks.one_of("dlpack", self._dlpack, (None, True, False))
        self._uses_dlpack = tensors.DLPACK_HAS_NARROW_FLOATS if self._dlpack is None else self._dlpack
        self._device = device.inspect(self._samples[0].device)
        device.require_arch(self._device, self._archs, type(self).__name__, self._advice)
        if self._dlpack and not tensors.DLPACK_HAS_NARROW_FLOATS and self._device.arch != device.CPU:
            raise RuntimeError(f"dlpack=True needs torch 2.10 or later, and this is {torch.__version__}")

    def _compile(self) -> None:
        self._latest: tuple[bytes | None, _Plan] = (None, self._plan_for(self._samples))
        kernels = _backends.load_kernels(self._problem, self._tiling, self._device)
        self._layout_of = kernels[0].layout_of if kernels and self._uses_dlpack else lambda *tensors: None

    def _launch_with_fresh_amax(self) -> Launch:
        """For the wrappers, which check the addresses of the inputs and own the outputs."""
        self.check_support()
        return self._make_plan(self._samples, fresh_amax=True).launch

    def _make_plan(self, signature: tuple[tuple, ...], fresh_amax: bool = False) -> _Plan:
        given = [tensors.describe(fields) for fields in signature]
        for name, tensor, sample in zip(NAMES, given, self._samples, strict=True):
            checks.require(
                tensor.dtype == sample.dtype, name, f"its sample's dtype, {sample.dtype}", tensor.dtype
            )
            checks.same_device({"its sample": sample, name: tensor})
        problem = _validation.check_problem(given, self._acc_dtype, self._sf_vec_size)
        launch = _backends.prepare(problem, self._tiling, self._device, self._uses_dlpack, fresh_amax)
        return _Plan(launch, _validation.address_check(given))

    def _find_plan(self, given: Sequence[torch.Tensor]) -> _Plan:
        """Tensors laid out as in the latest call are recognised through DLPack, which is quicker."""
        try:
            layout = self._layout_of(*given)
        except (BufferError, RuntimeError, TypeError):  # not exportable: the checks will say what is wrong
            layout = None
        latest_layout, plan = self._latest
        if layout is None or layout != latest_layout:
            plan = self._plan_for(tensors.signature(given, NAMES))
            self._latest = layout, plan
        return plan

    def execute(
        self,
        a_tensor: torch.Tensor,
        b_tensor: torch.Tensor,
        sfa_tensor: torch.Tensor,
        sfb_tensor: torch.Tensor,
        c_tensor: torch.Tensor,
        amax_tensor: torch.Tensor,
        current_stream: Any = None,
        skip_compile: bool = False,
    ) -> None:
        """Write C, and raise `amax_tensor` to max|C| if that is larger.

        The tensors need the dtypes and the device of the samples. Their sizes and strides may differ.
        """
        if not self._compiled:
            self._require_compiled(skip_compile)
        given = (a_tensor, b_tensor, sfa_tensor, sfb_tensor, c_tensor, amax_tensor)
        launch, check_addresses = self._find_plan(given)
        check_addresses(given)
        streams.run_on(self._device, current_stream, launch, given)


class GemmAmax(_Operator):
    """Block-scaled GEMM with amax, on whatever the tensors are on: Blackwell, Hopper or the CPU.

    A heuristic chooses `mma_tiler_mn` and `cluster_shape_mn` where they are None. Only Blackwell follows
    them to the letter.
    """

    _archs = tuple(_backends.BACKENDS)
    _advice = _backends.ADVICE


class GemmAmaxSm90(_Operator):
    """`GemmAmax` for Hopper only."""

    _archs = ("sm_90a",)


class GemmAmaxSm100(_Operator):
    """`GemmAmax` for SM100 and SM103 only, with the arguments and defaults of cudnn-frontend's class."""

    _archs = ("sm_100a", "sm_103a")

    def __init__(
        self,
        sample_a: torch.Tensor,
        sample_b: torch.Tensor,
        sample_sfa: torch.Tensor,
        sample_sfb: torch.Tensor,
        sample_c: torch.Tensor,
        sample_amax: torch.Tensor,
        acc_dtype: torch.dtype = torch.float32,
        mma_tiler_mn: tuple[int, int] = (128, 128),
        cluster_shape_mn: tuple[int, int] = (1, 1),
        sf_vec_size: int = 32,
        *,
        dlpack: bool | None = None,
    ) -> None:
        samples = (sample_a, sample_b, sample_sfa, sample_sfb, sample_c, sample_amax)
        super().__init__(*samples, acc_dtype, mma_tiler_mn, cluster_shape_mn, sf_vec_size, dlpack=dlpack)
