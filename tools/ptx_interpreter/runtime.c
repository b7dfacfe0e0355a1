/* As much of the CUDA runtime as a CuTe DSL launcher calls. Launches and tensor maps go to runtime.py.
 *
 * It is linked into the kernel's library, which binds its own symbols first, so it takes the place of a real
 * runtime that the process may have loaded.
 */
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, NO_CONTEXT = 201, NOT_FOUND = 500 };
enum { MAX_SHARED_OPT_IN = 97 };                                         /* a device attribute */
enum { STATIC_SHARED = 1, MAX_DYNAMIC_SHARED = 8, CARVEOUT = 9, LARGE_CLUSTERS = 14 }; /* of a kernel */
enum { SHARED_BYTES = 227 * 1024 };

struct kernel {
  char *name;
  int shared_limit, large_clusters, carveout;
};

void *interpreter_launch, *interpreter_encode_tiled; /* set from Python */
void *(*interpreter_memset)(void *, int, size_t) = memset;
int interpreter_has_context = 1, interpreter_refuses_maps; /* for a test to change */

int cudaLaunchKernelExC(const void *config, const struct kernel *kernel, void **arguments) {
  int (*launch)(const void *, const void *, void **) = interpreter_launch;
  return launch(config, kernel, arguments);
}

int cudaLibraryGetKernel(struct kernel **kernel, void *library, const char *name) {
  *kernel = malloc(sizeof **kernel);
  **kernel = (struct kernel){strdup(name), 48 * 1024, 0, -1};
  return SUCCESS;
}

int cudaFuncSetAttribute(struct kernel *kernel, int attribute, int value) {
  if (attribute == MAX_DYNAMIC_SHARED && value <= SHARED_BYTES) kernel->shared_limit = value;
  else if (attribute == LARGE_CLUSTERS) kernel->large_clusters = value;
  else if (attribute == CARVEOUT && value >= 0 && value <= 100) kernel->carveout = value;
  else return INVALID_VALUE;
  return SUCCESS;
}

int cudaKernelSetAttributeForDevice(struct kernel *kernel, int attribute, int value, int device) {
  return cudaFuncSetAttribute(kernel, attribute, value);
}

static int kernel_attribute(int *value, int attribute, struct kernel *kernel, int device) {
  *value = 0; /* the parser refuses static shared memory */
  return attribute == STATIC_SHARED ? SUCCESS : INVALID_VALUE;
}

int cudaDeviceGetAttribute(int *value, int attribute, int device) {
  *value = SHARED_BYTES;
  return attribute == MAX_SHARED_OPT_IN ? SUCCESS : INVALID_VALUE;
}

static int encode_tiled(void *map, int type, unsigned rank, void *address, void *sizes, void *strides,
                        void *box, void *traversal, int interleave, int swizzle, int promotion, int fill) {
  __typeof__(encode_tiled) *encode = interpreter_encode_tiled;
  if (!interpreter_has_context) return NO_CONTEXT;
  if (interpreter_refuses_maps) return INVALID_VALUE;
  return encode(map, type, rank, address, sizes, strides, box, traversal, interleave, swizzle, promotion,
                fill);
}

static int get_device(int *device, int ordinal) { return *device = ordinal, SUCCESS; }

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                     unsigned long long flags, int *status) {
  *function = !strcmp(name, "cuTensorMapEncodeTiled") ? (void *)encode_tiled
              : !strcmp(name, "cuKernelGetAttribute") ? (void *)kernel_attribute
              : !strcmp(name, "cuDeviceGet")          ? (void *)get_device
                                                      : NULL;
  if (status) *status = !*function;
  return *function ? SUCCESS : NOT_FOUND;
}

int cudaMemsetAsync(void *address, int value, size_t size, void *stream) {
  return interpreter_memset(address, value, size), SUCCESS;
}

int cudaLibraryLoadData(void **library) { return *library = &interpreter_launch, SUCCESS; }
int cudaLibraryUnload(void *library) { return SUCCESS; }
int cudaGetDevice(int *device) { return *device = 0, SUCCESS; }
int cudaSetDevice(int device) { return interpreter_has_context = 1, SUCCESS; }
int cudaGetDeviceCount(int *count) { return *count = 1, SUCCESS; }
int cudaDriverGetVersion(int *version) { return *version = 13000, SUCCESS; }
int cudaGetLastError(void) { return SUCCESS; }
const char *cudaGetErrorName(int error) { return "cudaErrorInterpreter"; }
const char *cudaGetErrorString(int error) { return "the interpreter's runtime refused a call"; }
