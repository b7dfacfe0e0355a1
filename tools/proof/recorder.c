/* Stands in for the CUDA runtime under a compiled launcher, and hands its launch to Python. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { RANK = 3 };

void (*on_launch)(const void *config, void **parameters);

int _cudaLaunchKernelEx(const void *config, const void *kernel, void **parameters) {
  on_launch(config, parameters);
  return 0;
}

/* A real map is opaque. This one keeps what it was made from, for `TensorMap` in launch.py to read. */
typedef struct {
  uint64_t address, extents[RANK], strides[RANK - 1];
  uint32_t box[RANK], steps[RANK], type, interleave, swizzle, fill;
} TensorMap;

int _cuTensorMapEncodeTiled(TensorMap *map, int type, uint32_t rank, uint64_t address,
                            const uint64_t *extents, const uint64_t *strides, const uint32_t *box,
                            const uint32_t *steps, int interleave, int swizzle, int promotion, int fill) {
  if (rank != RANK) abort();
  *map = (TensorMap){
      .address = address, .type = type, .interleave = interleave, .swizzle = swizzle, .fill = fill};
  memcpy(map->extents, extents, sizeof map->extents);
  memcpy(map->strides, strides, sizeof map->strides);
  memcpy(map->box, box, sizeof map->box);
  memcpy(map->steps, steps, sizeof map->steps);
  return 0;
}

/* There is no device to load the kernel on, so the functions that would do it are never called. */
int cuda_dialect_init_library_once(void) { return 0; }
void cuda_dialect_unload_library_once(void) {}
void cuda_dialect_assert_success(int status) {
  if (status) abort();
}

#define UNREACHED(name) void name(void) { abort(); }
UNREACHED(CuteDSLRT_TVMFFISetRaisedCudaError)
UNREACHED(_cuKernelGetAttribute)
UNREACHED(_cudaDeviceGetAttribute)
UNREACHED(_cudaKernelSetAttributeForDevice)
UNREACHED(_cudaLibraryGetKernel)
UNREACHED(_cudaLibraryLoadData)
