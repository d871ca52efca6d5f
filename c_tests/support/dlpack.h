#ifndef TESTS_DLPACK_H
#define TESTS_DLPACK_H

#include <stdint.h>

/* The layout of DLPack's DLManagedTensor. */
typedef struct Tensor {
  void *data;
  int device_type, device_id, ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
  void *context;
  void (*deleter)(struct Tensor *);
} Tensor;

#endif
