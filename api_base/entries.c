/* The ways into a kernel library. This file is linked into every one, beside the compiled launcher.
 *
 * `run` makes all the launches of a plan in one call from Python. launches.py describes them.
 */
#include <setjmp.h>
#include <stdio.h>
#include <tvm/ffi/c_api.h>

int __tvm_ffi_with_pointers(void *self, const TVMFFIAny *args, int32_t count, TVMFFIAny *result);
int cudaGetDevice(int *device);
int cudaSetDevice(int device);
const char *cudaGetErrorString(int status);
int cudaMemsetAsync(void *address, int value, size_t size, void *stream);

enum { NO_CONTEXT = 201 }; /* CUDA_ERROR_INVALID_CONTEXT */
enum { SLOT_BIT = 62, OFFSET_BITS = 48, STREAM = 0, MAX_TUPLES = 32, MAX_ITEMS = 192 };

static int fail(const char *what, int status) {
  char message[160];
  snprintf(message, sizeof message, "%s (%d)", what, status);
  TVMFFIErrorSetRaisedFromCStr("RuntimeError", message);
  return -1;
}

/* The launcher reports CUDA's errors through this. DSL 4.9's static runtime has it, and 4.8's does not. */
__attribute__((weak)) void CuteDSLRT_TVMFFISetRaisedCudaError(void *set_error, int32_t status) {
  fail(cudaGetErrorString(status), status);
}

/* The launcher ends the process if the driver refuses a tensor map. The linker sends that call here. */
static _Thread_local struct {
  jmp_buf caller;
  int status;
} refusal;

void __wrap_cuda_dialect_assert_success(int status) {
  if (!status) return;
  refusal.status = status;
  longjmp(refusal.caller, 1);
}

/* The launcher. Only the runtime gives a new thread a context, so the driver may find none at first.
 * Tensor maps are made before anything is launched, and so a second try is safe. */
int __tvm_ffi_launch(void *self, const TVMFFIAny *args, int32_t count, TVMFFIAny *result) {
  volatile int tries = 0;
  int device;
  if (setjmp(refusal.caller)) {
    int may_retry = refusal.status == NO_CONTEXT && !tries++;
    if (!may_retry || cudaGetDevice(&device) || cudaSetDevice(device))
      return fail("the CUDA driver refused to encode a tensor map", refusal.status);
  }
  return __tvm_ffi_with_pointers(self, args, count, result);
}

/* Takes an address and a stream, and zeroes one word. */
int __tvm_ffi_clear(void *self, const TVMFFIAny *args, int32_t count, TVMFFIAny *result) {
  int status = cudaMemsetAsync((void *)args[0].v_int64, 0, 4, (void *)args[1].v_int64);
  return status ? fail("cudaMemsetAsync failed", status) : 0;
}

typedef struct {
  TVMFFIObject header;
  TVMFFISeqCell cell;
} Tuple;

/* A launcher only borrows its arguments, so a launch's are put together on the stack. */
typedef struct {
  const TVMFFIAny *given;
  int given_count, tuple_count, item_count;
  Tuple tuples[MAX_TUPLES];
  TVMFFIAny items[MAX_ITEMS];
} Frame;

static TVMFFIAny integer(int64_t value) { return (TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = value}; }

static TVMFFIAny address_of(const DLTensor *tensor) {
  return integer((int64_t)tensor->data + tensor->byte_offset);
}

static TVMFFIAny with_offset(TVMFFIAny given, int64_t offset) {
  switch (given.type_index) {
    case kTVMFFIInt:
      return integer(given.v_int64 + offset);
    case kTVMFFIDLTensorPtr:
      return with_offset(address_of(given.v_ptr), offset);
    case kTVMFFITensor: /* the DLTensor follows the object's header */
      return with_offset(address_of((const DLTensor *)(given.v_obj + 1)), offset);
    default:
      return given;
  }
}

/* Copies `count` items, with what the call gave in place of each slot. Returns NULL if they do not fit. */
static TVMFFIAny *fill(Frame *frame, const TVMFFIAny *items, int count, int spare) {
  TVMFFIAny *filled = frame->items + frame->item_count;
  if ((frame->item_count += count + spare) > MAX_ITEMS) return NULL;
  for (int i = 0; i < count; i++) {
    TVMFFIAny item = filled[i] = items[i];
    if (item.type_index == kTVMFFIArray) {
      if (frame->tuple_count == MAX_TUPLES) return NULL;
      Tuple *tuple = &frame->tuples[frame->tuple_count++];
      *tuple = *(const Tuple *)item.v_obj;
      if (!(tuple->cell.data = fill(frame, tuple->cell.data, tuple->cell.size, 0))) return NULL;
      filled[i].v_obj = &tuple->header;
    } else if (item.type_index == kTVMFFIInt && item.v_int64 >> SLOT_BIT == 1) {
      int64_t slot = item.v_int64 - (1LL << SLOT_BIT), index = slot >> OFFSET_BITS;
      if (index >= frame->given_count) return NULL;
      filled[i] = with_offset(frame->given[index], slot - (index << OFFSET_BITS));
    }
  }
  return filled;
}

/* Takes the launches, and then a value for each slot. Each is a function and its arguments but the stream. */
int __tvm_ffi_run(void *self, const TVMFFIAny *args, int32_t count, TVMFFIAny *result) {
  const TVMFFISeqCell *launches = &((const Tuple *)args[0].v_obj)->cell;
  Frame frame;
  frame.given = args + 1, frame.given_count = count - 1;
  for (int i = 0; i < launches->size; i++) {
    const TVMFFISeqCell *launch = &((const Tuple *)((const TVMFFIAny *)launches->data)[i].v_obj)->cell;
    const TVMFFIAny *function = launch->data;
    frame.tuple_count = frame.item_count = 0;
    TVMFFIAny *arguments = fill(&frame, function + 1, launch->size - 1, 1), ignored = {0};
    if (!arguments) return fail("a plan's launch has too many arguments, or a slot with no value", i);
    arguments[launch->size - 1] = frame.given[STREAM];
    if (TVMFFIFunctionCall(function->v_obj, arguments, launch->size, &ignored)) return -1;
  }
  return 0;
}
