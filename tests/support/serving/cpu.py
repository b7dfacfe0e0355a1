"""A platform for vLLM's own wheel, which is built for GPUs, on a CPU."""

import os

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class TorchCpu(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # x86 demands triton-cpu, and the others get a runner that needs no Triton

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def check_and_update_config(cls, config):
        super().check_and_update_config(config)
        config.parallel_config.worker_cls = "tests.support.serving.worker.Worker"
        config.compilation_config.custom_ops = ["none"]
        config.kernel_config.enable_jit_warmup = False  # it would call the sampler's other operators
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # a new process would import vLLM again
