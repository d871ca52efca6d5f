/* A program's own work on GPU 0, for the suites beside this. */
#ifndef TESTS_WORK_H
#define TESTS_WORK_H

#include <cuda.h>

#include "store.h"

#define CUDA(call) EQUAL(call, CUDA_SUCCESS)
/* Large enough for a page-locked mirror, and to be split over the servers. */
#define LARGE LIST(1200000)

/* A new stream, which this thread's calls are ordered against from now on. */
CUstream use_new_stream(void);
/* Queues the filling of a float32 array. */
void fill(CUstream stream, NDArrayHandle array, double value);
/* Holds a stream up until the result is set to 1. */
_Atomic unsigned *hold(CUstream stream);
/* The last element of a float32 array, read with no help from the library. */
float peek(NDArrayHandle array);

#endif
