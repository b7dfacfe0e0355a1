"""The operator classes."""

from collections.abc import Callable, Collection, Sequence
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple

import torch

from api_base import APIBase, checks, device, gate, streams, torch_compat
from api_base.device import Device
from api_base.gate import Signature
from api_base.tensors import DLPACK_HAS_NARROW_FLOATS, TensorDesc, describe
from gemm_amax import _routes
from gemm_amax._api import gradients
from gemm_amax._core import validation
from gemm_amax._core.plan import Plan, remember
from gemm_amax._core.problem import Amax, Tiling
from gemm_amax._core.validation import NAMES


class Settings(NamedTuple):
    """What an operator's samples and options fix, once they have passed."""

    samples: tuple[TensorDesc, ...]
    sf_vec_size: int
    tiling: Tiling
    device: Device


class Prepared(NamedTuple):
    plan: Plan
    as_buffers: Callable[[Sequence[Any]], Sequence[Any]]  # from the operator's order to the plan's
    check_overlap: Callable[[Sequence[int]], None]

    def run(self, tensors: Sequence[torch.Tensor], buffers: Sequence[Any]) -> None:
        self.plan.run(self.as_buffers(tensors), 1.0, self.as_buffers(buffers))


def prepare(signature: Signature, settings: Settings, amax: Amax = Amax.MERGED) -> Prepared:
    given = list(map(describe, signature))
    for name, tensor, sample in zip(NAMES, given, settings.samples, strict=True):
        checks.require(tensor is not None, name, "a torch.Tensor", "NoneType")
        checks.require(
            tensor.dtype == sample.dtype, name, f"its sample's dtype, {sample.dtype}", tensor.dtype
        )
        checks.same_device({"its sample": sample, name: tensor})
    problem, swapped = validation.check_problem(given, torch.float32, settings.sf_vec_size)
    problem = problem._replace(epilogue=problem.epilogue._replace(amax=amax), tiling=settings.tiling)
    as_buffers = itemgetter(4, 5, 1, 0, 3, 2) if swapped else itemgetter(4, 5, 0, 1, 2, 3)
    return Prepared(_routes.plan(problem, settings.device), as_buffers, validation.overlap_check(given))


def _describe_sample(name: str, sample: Any) -> TensorDesc:
    """A description may stand in for the tensor."""
    if isinstance(sample, TensorDesc):
        return sample
    gate.check_kind(name, sample)
    return gate.describe_sample(sample)


def _placed(samples: tuple[TensorDesc, ...]) -> tuple[TensorDesc, ...]:
    """One on the meta device stands for a tensor beside the others, or else on the current GPU or the CPU."""
    real = [sample.device for sample in samples if sample.device.type != "meta"]
    if real:
        where = real[0]
    elif torch.cuda.is_available():
        where = torch.device("cuda", torch.cuda.current_device())
    else:
        where = torch.device("cpu")
    return tuple(each._replace(device=where) if each.device.type == "meta" else each for each in samples)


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
        # The samples are not kept, so what is wrong with them must be noted now for check_support.
        samples = (sample_a, sample_b, sample_sfa, sample_sfb, sample_c, sample_amax)
        self._complaint = None
        try:
            self._samples = _placed(tuple(map(_describe_sample, NAMES, samples)))
        except ValueError as error:
            self._complaint = str(error)

    def _check(self) -> None:
        if self._complaint:
            raise ValueError(self._complaint)
        validation.check_problem(self._samples, self._acc_dtype, self._sf_vec_size)
        tiling = validation.check_tiling(self._tile, self._cluster)
        checks.one_of("dlpack", self._dlpack, (None, True, False))
        target = device.inspect(self._samples[0].device)
        device.require_arch(target, self._archs, type(self).__name__, self._advice)
        if self._dlpack and not DLPACK_HAS_NARROW_FLOATS and target.arch != device.CPU:
            raise RuntimeError(f"dlpack=True needs torch 2.10 or later, and this is {torch.__version__}")
        self._settings = Settings(self._samples, self._sf_vec_size, tiling, target)

    def _compile(self) -> None:
        prepared = remember(prepare, self._samples, self._settings)
        self._kept: tuple[Signature, Prepared, gate.Lookalikes | None] = (self._samples, prepared, None)

    def _admit(self, tensors: Sequence[Any]) -> tuple[Sequence[Any], list[int], Prepared, bool]:
        """A signature that comes twice running is likely to stay, and is then worth learning.

        The last result is whether autograd has to be told of the call. Such a one is never learnt.
        """
        given, signature, addresses = gate.admit(NAMES, tensors)
        prepared = remember(prepare, signature, self._settings)
        if requires_grad := any(tensor.requires_grad for tensor in given):
            gradients.check_target("c", given[4])
            gradients.check_target("amax", given[5])
        is_learnt = signature == self._kept[0] and not requires_grad
        self._kept = signature, prepared, gate.Lookalikes(given, addresses) if is_learnt else None
        return given, addresses, prepared, requires_grad and torch.is_grad_enabled()

    def _tell_autograd(self, tensors: Sequence[Any]) -> None:
        """A copy onto itself moves nothing, and gives a tensor a new history."""
        sources = gradients.sources(**dict(zip(NAMES[:4], tensors, strict=False)))
        for written in tensors[4:]:
            written.copy_(gradients.refusing(written.detach(), sources, type(self).__name__))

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
        given: Sequence[Any] = (a_tensor, b_tensor, sfa_tensor, sfb_tensor, c_tensor, amax_tensor)
        (_, prepared, lookalikes), is_recorded = self._kept, False
        if not (addresses := lookalikes and lookalikes.addresses(given)):
            given, addresses, prepared, is_recorded = self._admit(given)
        prepared.check_overlap(addresses)
        torch_compat.count_write(given[4:])
        buffers = given if self._dlpack else addresses
        if current_stream is None:
            prepared.run(given, buffers)
        else:
            streams.run_on(current_stream, prepared.run, given, buffers)
        if is_recorded:
            self._tell_autograd(given)


class GemmAmax(_Operator):
    """Block-scaled GEMM with amax, on whatever the tensors are on: Blackwell, Hopper or the CPU.

    A heuristic chooses `mma_tiler_mn` and `cluster_shape_mn` where they are None. Only SM100 and SM103
    follow them to the letter.
    """

    _archs = tuple(_routes.TABLE)
    _advice = _routes.ADVICE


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
