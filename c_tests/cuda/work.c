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

_Atomic unsigned *hold(CUstream stream) {
  static _Alignas(4096) _Atomic unsigned words[1024];
  static size_t count;
  CUdeviceptr address;
  if (count == 0) CUDA(cuMemHostRegister((void *)words, sizeof words, CU_MEMHOSTREGISTER_DEVICEMAP));
  CUDA(cuMemHostGetDevicePointer(&address, (void *)words, 0));
  CUDA(cuStreamWaitValue32(stream, address + count * sizeof *words, 1, CU_STREAM_WAIT_VALUE_EQ));
  return &words[count++];
}

float peek(NDArrayHandle array) {
  static CUstream stream;
  if (!stream) stream = new_stream();
  float value;
  CUDA(cuMemcpyDtoHAsync(&value, (CUdeviceptr)data_of(array) + 4 * (length_of(array) - 1), 4, stream));
  CUDA(cuStreamSynchronize(stream));
  return value;
}
