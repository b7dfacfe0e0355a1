/* The second way into a kernel library, linked into every one.
 *
 * The compiled launcher takes raw pointers. This entry takes the same arguments with DLPack tensors in
 * their place, so both run one and the same kernel.
 */
#include <string.h>
#include <tvm/ffi/c_api.h>

int __tvm_ffi_with_pointers(void *self, const TVMFFIAny *args, int32_t count, TVMFFIAny *result);

static const DLTensor *as_tensor(const TVMFFIAny *arg) {
  switch (arg->type_index) {
    case kTVMFFIDLTensorPtr:
      return arg->v_ptr;
    case kTVMFFITensor: /* the DLTensor follows the object's header */
      return (const DLTensor *)(arg->v_obj + 1);
    default:
      return NULL;
  }
}

int __tvm_ffi_with_dlpack(void *self, const TVMFFIAny *args, int32_t count, TVMFFIAny *result) {
  TVMFFIAny lowered[count + 1];
  for (int32_t i = 0; i < count; i++) {
    const DLTensor *tensor = as_tensor(&args[i]);
    lowered[i] = args[i];
    if (tensor) {
      lowered[i].type_index = kTVMFFIOpaquePtr;
      lowered[i].v_ptr = (char *)tensor->data + tensor->byte_offset;
    }
  }
  return __tvm_ffi_with_pointers(self, lowered, count, result);
}

static char *append(char *end, const void *bytes, size_t size) { return (char *)memcpy(end, bytes, size) + size; }

/* Bytes that are equal exactly when devices, types, shapes and strides are, or None for other arguments.
 * Reading those from Python would be a fifth of a call's host time. */
int __tvm_ffi_layout_of(void *self, const TVMFFIAny *args, int32_t count, TVMFFIAny *result) {
  enum { MAX_RANK = 8 };
  char layout[1 + count * (sizeof(DLTensor) + 2 * MAX_RANK * sizeof(int64_t))], *end = layout;
  for (int32_t i = 0; i < count; i++) {
    const DLTensor *tensor = as_tensor(&args[i]);
    if (!tensor || tensor->ndim > MAX_RANK || (tensor->ndim && !tensor->strides)) return 0;
    end = append(end, &tensor->device, sizeof tensor->device);
    end = append(end, &tensor->dtype, sizeof tensor->dtype);
    end = append(end, &tensor->ndim, sizeof tensor->ndim);
    end = append(end, tensor->shape, tensor->ndim * sizeof(int64_t));
    end = append(end, tensor->strides, tensor->ndim * sizeof(int64_t));
  }
  return TVMFFIBytesFromByteArray(&(TVMFFIByteArray){layout, end - layout}, result);
}
