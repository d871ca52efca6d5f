/* The dense workloads.
 *
 * Exchanges are in place, one call per key, as Gluon's Trainer issues them. That is also MXNet's
 * fastest form. Without an optimizer the values grow with every step, so before they would overflow
 * they are checked and filled afresh, outside the timed part. */
#include <math.h>
#include <string.h>

#include "kvbench.h"
#include "tensors.h"

enum { PERIOD = 251, MAX_WORKERS = 64 };
enum { GROWTH_BITS = 100 }; /* what a float has left above a first sum */

static const Tensors *tensors;
static NDArrayHandle arrays[MAX_KEYS];
static float *scratch;
static int fused, under_adam;
static int fills, steps_since_fill;

/* Every array repeats a pattern of PERIOD values from an offset that differs by key and fill, so
 * misplaced and stale data are both caught. It is held twice over, to be read from any offset. */
typedef struct {
  float values[2 * PERIOD];
} Pattern;

static Pattern multiples(double scale) {
  Pattern pattern;
  for (int i = 0; i < 2 * PERIOD; i++) pattern.values[i] = (float)(scale * (i % PERIOD + 1));
  return pattern;
}

static const float *period_of(const Pattern *pattern, int key) { return pattern->values + (7 * key + 13 * fills) % PERIOD; }

static size_t stretch(size_t length, size_t at) { return length - at < PERIOD ? length - at : PERIOD; }

static void fill(Pattern pattern) {
  for (int key = 0; key < tensors->count; key++) {
    size_t length = tensors->lengths[key];
    for (size_t at = 0; at < length; at += PERIOD)
      memcpy(scratch + at, period_of(&pattern, key), stretch(length, at) * sizeof *scratch);
    MX(MXNDArraySyncCopyFromCPU(arrays[key], scratch, length));
  }
}

static void expect(Pattern pattern) {
  for (int key = 0; key < tensors->count; key++) {
    size_t length = tensors->lengths[key];
    const float *want = period_of(&pattern, key);
    MX(MXNDArraySyncCopyToCPU(arrays[key], scratch, length));
    for (size_t at = 0; at < length; at += PERIOD)
      for (size_t i = 0; i < stretch(length, at); i++)
        if (!(fabsf(scratch[at + i] - want[i]) <= 1e-4f * want[i]))
          DIE("key %d[%zu] is %g, not %g", key, at + i, scratch[at + i], want[i]);
  }
}

/* What Adam makes of a weight when each worker's gradient is the weight itself. */
static double after_adam(double weight, int workers, int steps) {
  double mean = 0, variance = 0;
  for (int t = 1; t <= steps; t++) {
    double gradient = workers * weight;
    mean = 0.9 * mean + 0.1 * gradient;
    variance = 0.999 * variance + 0.001 * gradient * gradient;
    weight -= 0.001 * sqrt(1 - pow(0.999, t)) / (1 - pow(0.9, t)) * mean / (sqrt(variance) + 1e-8);
  }
  return weight;
}

static Pattern expected(Job job) {
  if (!under_adam) return multiples((job.workers + 1) / 2.0 * pow(job.workers, steps_since_fill));
  Pattern weights = multiples(1);
  for (int i = 0; i < 2 * PERIOD; i++) weights.values[i] = (float)after_adam(weights.values[i], job.workers, steps_since_fill);
  return weights;
}

/* Checks the arrays, then wipes them and checks what the servers hold. */
static void verify(Job job) {
  Pattern pattern = expected(job);
  /* Checking at once would take a core from a worker that is still being timed. */
  MX(MXKVStoreBarrier(job.store));
  expect(pattern);
  fill(multiples(0));
  for (int key = 0; key < tensors->count; key++) MX(MXKVStorePull(job.store, 1, &key, &arrays[key], 0));
  expect(pattern);
  MX(MXKVStoreBarrier(job.store));
}

static void refill(Job job) {
  fills++;
  steps_since_fill = 0;
  fill(multiples(job.rank + 1));
}

static int steps_before_overflow(Job job) {
  return under_adam || job.workers == 1 ? INT32_MAX : (int)(GROWTH_BITS / log2(job.workers)) - steps_since_fill;
}

static double step(Job job) {
  double start = now_ms();
  for (int key = 0; key < tensors->count; key++) {
    NDArrayHandle *array = &arrays[key];
    if (fused) {
      MX(MXKVStorePushPull(job.store, 1, &key, 1, &key, array, array, -key));
    } else {
      MX(MXKVStorePush(job.store, 1, &key, array, -key));
      MX(MXKVStorePull(job.store, 1, &key, array, -key));
    }
  }
  MX(MXNDArrayWaitAll());
  steps_since_fill++;
  return now_ms() - start;
}

void begin_dense(Job job, const char *workload) {
  if (job.workers > MAX_WORKERS) DIE("at most %d workers", MAX_WORKERS);
  tensors = tensors_of(workload);
  fused = strcmp(workload, "seed") != 0;
  under_adam = !strcmp(workload, "adam");
  scratch = allocate(tensors->longest, sizeof *scratch);
  for (int key = 0; key < tensors->count; key++) {
    uint32_t length = (uint32_t)tensors->lengths[key];
    MX(MXNDArrayCreateEx(&length, 1, CPU, 0, 0, FLOAT32, &arrays[key]));
  }
  fill(multiples(1));
  for (int key = 0; key < tensors->count; key++) MX(MXKVStoreInit(job.store, 1, &key, &arrays[key]));
  if (!under_adam) refill(job);
  step(job);
}

double time_dense(Job job, int steps, double *ms) {
  double cpu_ms = 0;
  for (int done = 0; done < steps;) {
    if (steps_before_overflow(job) < 2) {
      verify(job);
      refill(job);
    }
    /* The untimed step also brings the workers into step. */
    MX(MXKVStoreBarrier(job.store));
    step(job);
    begin_traffic(job);
    cpu_ms -= watched_cpu_ms(job);
    while (done < steps && steps_before_overflow(job) > 0) ms[done++] = step(job);
    cpu_ms += watched_cpu_ms(job);
    end_traffic(job);
  }
  return cpu_ms;
}

void end_dense(Job job) {
  verify(job);
  for (int key = 0; key < tensors->count; key++) MX(MXNDArrayFree(arrays[key]));
  free(scratch);
}
