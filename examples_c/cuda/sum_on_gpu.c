/* Sums gradients that lie on a GPU, while the GPU computes the next layer's.
 *
 *   nvcc examples_c/cuda/sum_on_gpu.c $(pkg-config --cflags --libs kvscope) -lcuda -o sum_on_gpu
 *   kvscope launch -n 2 -- ./sum_on_gpu
 *
 * It uses CUDA's driver API. With the runtime API, pass a cudaStream_t in the same way. */
#include <cuda.h>
#include <string.h>

#include "../must.h"

enum { LAYERS = 4, WEIGHTS = 1 << 18, STEPS = 3, GPU = 2 };

static void must_cuda(CUresult status) {
  if (status == CUDA_SUCCESS) return;
  fprintf(stderr, "CUDA error %d\n", (int)status);
  exit(EXIT_FAILURE);
}

/* Stands for a layer's backward pass. Like a kernel, it is only queued. */
static void compute_gradient(NDArrayHandle gradient, float value, CUstream stream) {
  void *address;
  unsigned bits;
  memcpy(&bits, &value, sizeof bits);
  MUST(MXNDArrayGetData(gradient, &address));
  must_cuda(cuMemsetD32Async((CUdeviceptr)address, bits, WEIGHTS, stream));
}

int main(void) {
  KVStoreHandle store;
  int rank, workers, gpus;
  MUST(MXKVStoreCreate("dist_sync", &store));
  MUST(MXKVStoreGetRank(store, &rank));
  MUST(MXKVStoreGetGroupSize(store, &workers));

  CUdevice device;
  CUcontext context;
  CUstream stream;
  must_cuda(cuInit(0));
  must_cuda(cuDeviceGetCount(&gpus));
  int gpu = rank % gpus;
  must_cuda(cuDeviceGet(&device, gpu));
  must_cuda(cuDevicePrimaryCtxRetain(&context, device));
  must_cuda(cuCtxPushCurrent(context));
  must_cuda(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  MUST(KVScopeSetStream(gpu, stream));

  int keys[LAYERS];
  NDArrayHandle gradients[LAYERS];
  for (int layer = 0; layer < LAYERS; layer++) {
    keys[layer] = layer;
    MUST(MXNDArrayCreate((uint32_t[]){WEIGHTS}, 1, GPU, gpu, 0, &gradients[layer]));
  }
  MUST(MXKVStoreInit(store, LAYERS, keys, gradients));

  static float sum[WEIGHTS];
  bool right = true;
  for (int step = 1; step <= STEPS; step++) {
    /* Nothing in this loop waits. Each sum begins when the stream has got that far. */
    for (int layer = LAYERS - 1; layer >= 0; layer--) {
      compute_gradient(gradients[layer], (float)(step * (rank + 1)), stream);
      MUST(MXKVStorePushPull(store, 1, &keys[layer], 1, &keys[layer], &gradients[layer], &gradients[layer], -layer));
    }
    /* After this the sums are on the GPU, for any stream to use. */
    MUST(MXNDArrayWaitAll());
    MUST(MXNDArraySyncCopyToCPU(gradients[0], sum, WEIGHTS));
    int expected = step * workers * (workers + 1) / 2;
    if (rank == 0) printf("step %d: the sum is %g (expected %d)\n", step, sum[0], expected);
    right &= sum[0] == (float)expected && sum[WEIGHTS - 1] == (float)expected;
  }

  for (int layer = 0; layer < LAYERS; layer++) MUST(MXNDArrayFree(gradients[layer]));
  MUST(MXKVStoreFree(store));
  return right ? EXIT_SUCCESS : EXIT_FAILURE;
}
