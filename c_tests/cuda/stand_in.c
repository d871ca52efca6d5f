/* A CUDA driver for machines with no GPU. It is built as libcuda.so.1.
 *
 * It is strict where a real one hides mistakes. The CPU faults on a GPU's addresses, new memory holds rubbish, every
 * call needs the right context, and each stream is a thread that starts its work late. So a missing wait reads
 * stale values. CUDA_VISIBLE_DEVICES="" leaves it with no GPU, and otherwise it has two. */
#define _GNU_SOURCE
#include "stand_in.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { GPUS = 2, LATENESS_US = 500, MOST_BYTES = 1 << 30 };

typedef struct Work {
  /* It copies, fills with a pattern, or calls. */
  char *to;
  const char *from;
  size_t size, pattern_size;
  unsigned pattern;
  CUhostFn function;
  void *argument;
  struct Work *next;
} Work;

struct CUstream_st {
  CUcontext context;
  Work *first, *last;
  long queued, finished;
  bool is_capturing;
  pthread_cond_t has_work, has_finished;
  CUstream next;
};

struct CUctx_st {
  CUstream default_stream;
};

struct CUevent_st {
  CUcontext context;
  CUstream stream;
  long after;
};

/* A GPU's allocation, with the memory that holds its bytes, or a page-locked range with none. */
typedef struct Range {
  uintptr_t start;
  size_t size;
  char *bytes;
  struct Range *next;
} Range;

typedef struct {
  const char *name;
  long count;
  int failures;
  CUresult status;
} Counter;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct CUctx_st contexts[GPUS];
static CUstream streams;
static Range *allocations, *locked;
static Counter counters[64];
static _Thread_local CUcontext stack[8];
static _Thread_local int depth;
static _Thread_local CUstreamCaptureMode capture_mode;
static int global_captures;

static void unlock(const bool *unused) {
  (void)unused;
  pthread_mutex_unlock(&mutex);
}

/* Holds the mutex to the end of the block. */
#define LOCK __attribute__((cleanup(unlock))) const bool is_locked = pthread_mutex_lock(&mutex) == 0

static Counter *counter(const char *name) {
  Counter *found = counters;
  while (found->name && strcmp(found->name, name) != 0) found++;
  if (!found->name) found->name = strdup(name);
  return found;
}

long stand_in_count(const char *name) {
  LOCK;
  return counter(name)->count;
}

void stand_in_fail(const char *name, int times, CUresult status) {
  LOCK;
  counter(name)->failures = times;
  counter(name)->status = status;
}

/* Begins a function that needs a context. */
#define ENTER                                        \
  LOCK;                                              \
  Counter *own = counter(__func__);                  \
  own->count++;                                      \
  if (depth == 0) return CUDA_ERROR_INVALID_CONTEXT; \
  if (own->failures > 0) return own->failures--, own->status

/* The same for one that takes a `stream`. */
#define ENTER_STREAM                                      \
  ENTER;                                                  \
  if (!stream) stream = stack[depth - 1]->default_stream; \
  if (stream->context != stack[depth - 1]) return CUDA_ERROR_INVALID_HANDLE

/* Streams. */

static void perform(const Work *work) {
  if (work->function) {
    work->function(work->argument);
  } else if (work->from) {
    memcpy(work->to, work->from, work->size);
  } else if (work->pattern_size == 1) {
    memset(work->to, (int)work->pattern, work->size);
  } else {
    for (size_t at = 0; at < work->size; at += 4) memcpy(work->to + at, &work->pattern, 4);
  }
}

static void *run_stream(void *argument) {
  CUstream stream = argument;
  pthread_mutex_lock(&mutex);
  for (;;) {
    while (!stream->first) pthread_cond_wait(&stream->has_work, &mutex);
    Work *work = stream->first;
    stream->first = work->next;
    pthread_mutex_unlock(&mutex);
    usleep(LATENESS_US);
    perform(work);
    free(work);
    pthread_mutex_lock(&mutex);
    stream->finished++;
    pthread_cond_broadcast(&stream->has_finished);
  }
  return NULL;
}

static CUstream new_stream(CUcontext context) {
  CUstream stream = malloc(sizeof *stream);
  *stream = (struct CUstream_st){
      .context = context, .has_work = PTHREAD_COND_INITIALIZER, .has_finished = PTHREAD_COND_INITIALIZER, .next = streams};
  pthread_t thread;
  if (pthread_create(&thread, NULL, run_stream, stream) != 0) abort();
  return streams = stream;
}

static CUresult enqueue(CUstream stream, Work work) {
  Work *queued = memcpy(malloc(sizeof work), &work, sizeof work);
  *(stream->first ? &stream->last->next : &stream->first) = queued;
  stream->last = queued;
  stream->queued++;
  pthread_cond_signal(&stream->has_work);
  return CUDA_SUCCESS;
}

static CUresult await(CUstream stream, long count) {
  while (stream->finished < count) pthread_cond_wait(&stream->has_finished, &mutex);
  return CUDA_SUCCESS;
}

static void await_all(void) {
  for (CUstream stream = streams; stream; stream = stream->next) await(stream, stream->queued);
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  ENTER;
  /* Any other kind would wait for the default stream. */
  if (flags != CU_STREAM_NON_BLOCKING) return CUDA_ERROR_INVALID_VALUE;
  *stream = new_stream(stack[depth - 1]);
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  ENTER_STREAM;
  return await(stream, stream->queued);
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument) {
  ENTER_STREAM;
  return enqueue(stream, (Work){.function = function, .argument = argument});
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  ENTER_STREAM;
  *status = stream->is_capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  ENTER_STREAM;
  if (mode != CU_STREAM_CAPTURE_MODE_GLOBAL) return CUDA_ERROR_INVALID_VALUE;
  stream->is_capturing = true;
  global_captures++;
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
  ENTER_STREAM;
  stream->is_capturing = false;
  global_captures--;
  *graph = NULL;
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  CUstreamCaptureMode previous = capture_mode;
  capture_mode = *mode;
  *mode = previous;
  return CUDA_SUCCESS;
}

static void wait_for_one(void *word) {
  while (*(_Atomic unsigned *)word != 1) usleep(LATENESS_US);
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, unsigned value, unsigned flags) {
  ENTER_STREAM;
  if (value != 1 || flags != CU_STREAM_WAIT_VALUE_EQ) return CUDA_ERROR_INVALID_VALUE;
  return enqueue(stream, (Work){.function = wait_for_one, .argument = (void *)address});
}

/* Events. */

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  (void)flags;
  ENTER;
  *event = calloc(1, sizeof **event);
  (*event)->context = stack[depth - 1];
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  ENTER_STREAM;
  if (event->context != stream->context) return CUDA_ERROR_INVALID_HANDLE;
  event->stream = stream;
  event->after = stream->queued;
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  ENTER;
  if (global_captures && capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  return !event->stream || event->stream->finished >= event->after ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
  ENTER;
  return event->stream ? await(event->stream, event->after) : CUDA_SUCCESS;
}

/* Memory. */

/* The link to the range that holds these bytes, or to the end of the list. */
static Range **find(Range **list, uintptr_t start, size_t size) {
  while (*list && !((*list)->start <= start && start + size <= (*list)->start + (*list)->size)) list = &(*list)->next;
  return list;
}

static void add(Range **list, uintptr_t start, size_t size, char *bytes) {
  Range range = {start, size, bytes, *list};
  *list = memcpy(malloc(sizeof range), &range, sizeof range);
}

/* Takes the range that begins at `start` off its list, once every stream has ended its work. */
static Range take(Range **list, uintptr_t start) {
  await_all();
  Range **link = find(list, start, 1), *range = *link;
  if (!range || range->start != start) return (Range){0};
  Range taken = *range;
  *link = range->next;
  free(range);
  return taken;
}

static char *bytes_at(CUdeviceptr address, size_t size) {
  Range *range = *find(&allocations, address, size);
  return range ? range->bytes + (address - range->start) : NULL;
}

static CUdeviceptr new_address(char *bytes, size_t size) {
  uintptr_t address = (uintptr_t)mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  add(&allocations, address, size, bytes);
  return address;
}

CUdeviceptr stand_in_adopt(void *bytes, size_t size) {
  LOCK;
  return new_address(bytes, size);
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
  ENTER;
  if (size == 0) return CUDA_ERROR_INVALID_VALUE;
  if (size > MOST_BYTES) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = new_address(memset(malloc(size), 0x7b, size), size);
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  ENTER;
  Range range = take(&allocations, address);
  free(range.bytes);
  return range.size && munmap((void *)range.start, range.size) == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemHostRegister(void *start, size_t size, unsigned flags) {
  (void)flags;
  ENTER;
  uintptr_t first = (uintptr_t)start;
  for (Range *range = locked; range; range = range->next) {
    if (first < range->start + range->size && range->start < first + size) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  }
  add(&locked, first, size, NULL);
  counter("locked bytes")->count += (long)size;
  return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *start) {
  ENTER;
  Range range = take(&locked, (uintptr_t)start);
  counter("locked bytes")->count -= (long)range.size;
  return range.size ? CUDA_SUCCESS : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *address, void *start, unsigned flags) {
  ENTER;
  *address = (uintptr_t)start;
  return *find(&locked, *address, 1) && flags == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static CUresult copy(CUstream stream, char *to, const char *from, size_t size, const void *on_host) {
  if (!to || !from) return CUDA_ERROR_INVALID_VALUE;
  enqueue(stream, (Work){.to = to, .from = from, .size = size});
  if (*find(&locked, (uintptr_t)on_host, size)) return CUDA_SUCCESS;
  counter("pageable copies")->count++;
  return await(stream, stream->queued);
}

static Work interruption;
static int downloads_until_interruption;

void stand_in_before_download(int nth, CUhostFn function, void *argument) {
  LOCK;
  interruption = (Work){.function = function, .argument = argument};
  downloads_until_interruption = nth;
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
  ENTER_STREAM;
  if (downloads_until_interruption > 0 && --downloads_until_interruption == 0) enqueue(stream, interruption);
  return copy(stream, to, bytes_at(from, size), size, to);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
  ENTER_STREAM;
  return copy(stream, bytes_at(to, size), from, size, from);
}

static CUresult fill(CUstream stream, CUdeviceptr to, unsigned pattern, size_t pattern_size, size_t count) {
  size_t size = count * pattern_size;
  Work work = {.to = bytes_at(to, size), .size = size, .pattern = pattern, .pattern_size = pattern_size};
  return work.to ? enqueue(stream, work) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
  ENTER_STREAM;
  return fill(stream, to, value, 1, count);
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  ENTER_STREAM;
  return fill(stream, to, value, 4, count);
}

/* Devices and contexts. */

CUresult cuInit(unsigned flags) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  return flags ? CUDA_ERROR_INVALID_VALUE : visible && !*visible ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = error == CUDA_ERROR_NO_DEVICE ? "there is no device" : error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : NULL;
  return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int *count) {
  *count = GPUS;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int number) {
  *device = number;
  return 0 <= number && number < GPUS ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  LOCK;
  *context = &contexts[device];
  if (!(*context)->default_stream) (*context)->default_stream = new_stream(*context);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = depth ? stack[depth - 1] : NULL;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  if (depth == sizeof stack / sizeof *stack) abort();
  stack[depth++] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
  if (depth == 0) return CUDA_ERROR_INVALID_CONTEXT;
  *context = stack[--depth];
  return CUDA_SUCCESS;
}
