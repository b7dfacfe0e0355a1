"""How many clusters of a kernel that fills an SM can run at once.

A persistent kernel must launch no more: the surplus would wait for the others to finish, and double the
time. A cluster has to fit in one GPC, and those differ in size, so only the driver knows.
"""

import functools
from typing import Any

from api_base.device import Device

_EMPTY_KERNEL = b".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry probe() { ret; }\n\0"
_OVER_HALF_AN_SM_BYTES, _OVER_HALF_OF_SM120_BYTES = 200 * 1024, 96 * 1024


def resident_clusters(device: Device, cluster: tuple[int, int]) -> int:
    """0 if not even one fits, as on a small slice of a GPU."""
    ctas = cluster[0] * cluster[1]
    if ctas <= 2 or device.ordinal is None:  # SMs come in pairs
        return max(1, device.sm_count // ctas)
    shared_bytes = _OVER_HALF_OF_SM120_BYTES if device.arch.startswith("sm_12") else _OVER_HALF_AN_SM_BYTES
    return _ask_driver(device.ordinal, ctas, shared_bytes)


def _checked(returned: tuple) -> Any:
    status, *values = returned
    if status:
        raise RuntimeError(f"the CUDA driver could not count resident clusters: {status!r}")
    return values[0] if values else None


@functools.cache
def _ask_driver(index: int, ctas: int, shared_bytes: int) -> int:
    from cuda.bindings import driver

    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    attribute.value.clusterDim.x, attribute.value.clusterDim.y, attribute.value.clusterDim.z = ctas, 1, 1
    launch = driver.CUlaunchConfig()
    launch.gridDimX, launch.gridDimY, launch.gridDimZ = ctas, 1, 1
    launch.blockDimX, launch.blockDimY, launch.blockDimZ = 32, 1, 1
    launch.sharedMemBytes, launch.attrs, launch.numAttrs = shared_bytes, [attribute], 1
    names = driver.CUfunction_attribute
    settings = {
        names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: shared_bytes,
        names.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED: 1,
    }
    context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(index))))
    _checked(driver.cuCtxPushCurrent(context))
    try:
        probe = _checked(
            driver.cuModuleGetFunction(_checked(driver.cuModuleLoadData(_EMPTY_KERNEL)), b"probe")
        )
        for name, value in settings.items():
            _checked(driver.cuFuncSetAttribute(probe, name, value))
        answer = driver.cuOccupancyMaxActiveClusters(probe, launch)
        return 0 if answer[0] == driver.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE else _checked(answer)
    finally:
        driver.cuCtxPopCurrent()
