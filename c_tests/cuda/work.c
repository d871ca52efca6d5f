#include "work.h"

static CUstream new_stream(void) {
  CUcontext context;
  CUstream stream;
  CUDA(cuInit(0));
  CUDA(cuCtxGetCurrent(&context));
  if (!context) {
    CUDA(cuDevicePrimaryCtxRetain(&context, 0));
    CUDA(cuCtxPushCurrent(context));
  }
  CUDA(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  return stream;
}

CUstream use_new_stream(void) {
  CUstream stream = new_stream();
  OK(KVScopeSetStream(0, stream));
  return stream;
}

static size_t length_of(NDArrayHandle array) { return (size_t)shape_of(array).at[0]; }

void fill(CUstream stream, NDArrayHandle array, double value) {
  float single = (float)value;
  unsigned bits;
  memcpy(&bits, &single, sizeof bits);
  CUDA(cuMemsetD32Async((CUdeviceptr)data_of(array), bits, length_of(array), stream));
}

static void wait_at(void *gate) {
  while (sem_wait(gate) != 0) continue;
}

sem_t *hold(CUstream stream) {
  static sem_t gates[64];
  static size_t count;
  CHECK(count < COUNT(gates) && sem_init(&gates[count], 0, 0) == 0);
  CUDA(cuLaunchHostFunc(stream, wait_at, &gates[count]));
  return &gates[count++];
}

float peek(NDArrayHandle array) {
  static CUstream stream;
  if (!stream) stream = new_stream();
  float value;
  CUDA(cuMemcpyDtoHAsync(&value, (CUdeviceptr)data_of(array) + 4 * (length_of(array) - 1), 4, stream));
  CUDA(cuStreamSynchronize(stream));
  return value;
}
