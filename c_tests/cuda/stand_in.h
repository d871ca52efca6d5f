/* What tests can ask of the stand-in driver beyond CUDA's own API. */
#ifndef TESTS_STAND_IN_H
#define TESTS_STAND_IN_H

#include "cuda.h"

/* How often a function has been called, named as in "cuMemAlloc_v2". Also "locked bytes", now, and
 * "pageable copies". */
long stand_in_count(const char *name);
/* Makes a function's next `times` calls return `status`. */
void stand_in_fail(const char *name, int times, CUresult status);
/* Has a stream call `function` just before it makes the `nth` of the next copies to the host, counted from 1. */
void stand_in_before_download(int nth, CUhostFn function, void *argument);
/* An address on the GPU for memory that the caller keeps, and may change as if it were a kernel. */
CUdeviceptr stand_in_adopt(void *bytes, size_t size);

#endif
