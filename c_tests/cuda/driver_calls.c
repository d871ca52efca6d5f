/* What the library asks of the driver, and what it does when that fails. Only the stand-in can tell. */
#include <unistd.h>

#include "stand_in.h"
#include "trace.h"
#include "work.h"

static long costly_calls(void) {
  const char *names[] = {"cuMemAlloc_v2", "cuMemFree_v2",   "cuMemHostRegister_v2", "cuMemHostUnregister",
                         "cuEventCreate", "cuStreamCreate", "cuStreamSynchronize",  "pageable copies"};
  long count = 0;
  for (size_t i = 0; i < COUNT(names); i++) count += stand_in_count(names[i]);
  return count;
}

TEST(a_step_registers_allocates_and_synchronises_nothing) {
  NDArrayHandle array = zeros(F32, LIST(50000));
  int key = key_with(array);
  /* Several calls that wait at once leave more events and mirrors than one step can need. */
  NDArrayHandle others[6];
  for (size_t i = 0; i < COUNT(others); i++) others[i] = zeros(F32, LIST(50000));
  _Atomic unsigned *gate = hold(use_new_stream());
  for (size_t i = 0; i < COUNT(others); i++) OK(pull(ONE(key, others[i]), 0));
  *gate = 1;
  OK(MXNDArrayWaitAll());
  long before = costly_calls();
  for (int step = 0; step < 20; step++) {
    OK(push_pull(ONE(key, array), ONE(key, array)));
    OK(MXNDArrayWaitToRead(array));
  }
  EQUAL(costly_calls(), before);
}

TEST(past_the_limit_copies_are_pageable_and_still_right) {
  OK(MXInitPSEnv(1, TEXTS("KVSCOPE_MAX_PINNED_MB"), TEXTS("many")));
  FAILS(MXNDArrayCreate((uint32_t[]){1}, 1, GPU, 0, 0, &(NDArrayHandle){0}), "KVSCOPE_MAX_PINNED_MB", "many");
  OK(MXInitPSEnv(1, TEXTS("KVSCOPE_MAX_PINNED_MB"), TEXTS("3")));
  Entry entries[4];
  for (size_t i = 0; i < COUNT(entries); i++) {
    entries[i].array = filled(F32, LIST(1 << 18), share());
    entries[i].key = key_with(entries[i].array);
  }
  long pageable = stand_in_count("pageable copies");
  OK(push_pull((Entries){COUNT(entries), entries}, (Entries){COUNT(entries), entries}));
  OK(MXNDArrayWaitAll());
  CHECK(stand_in_count("pageable copies") > pageable);
  CHECK(2 << 20 <= stand_in_count("locked bytes") && stand_in_count("locked bytes") <= 3 << 20);
  for (size_t i = 0; i < COUNT(entries); i++) EQUAL(peek(entries[i].array), all_shares());
  OK(MXInitPSEnv(1, TEXTS("KVSCOPE_MAX_PINNED_MB"), TEXTS("")));
}

TEST(many_views_of_one_array_are_copied_together) {
  enum { VIEWS = 200 };
  if (workers() > 1) return;
  NDArrayHandle flat = filled(F32, LIST(VIEWS), 3), views[VIEWS];
  int keys[VIEWS];
  for (int i = 0; i < VIEWS; i++) {
    OK(MXNDArraySlice(flat, i, i + 1, &views[i]));
    keys[i] = unused_key();
    keep(views[i]);
  }
  OK(MXKVStoreInit(store(), VIEWS, keys, views));
  set_values(flat, scaled(values_of(flat), 0));
  long waits = stand_in_count("cuEventSynchronize");
  OK(MXKVStorePull(store(), VIEWS, keys, views, 0));
  HOLDS_ONLY(flat, 3);
  CHECK(stand_in_count("cuEventSynchronize") - waits < VIEWS / 4);
}

TEST(a_pinned_array_is_locked_while_it_lives) {
  long before = stand_in_count("locked bytes");
  NDArrayHandle array;
  OK(MXNDArrayCreate((uint32_t[]){100}, 1, PINNED, 0, 0, &array));
  EQUAL(stand_in_count("locked bytes"), before + 400);
  OK(MXNDArrayFree(array));
  EQUAL(stand_in_count("locked bytes"), before);
}

TEST(memory_that_cannot_be_locked_is_used_as_it_is) {
  NDArrayHandle array = filled(F32, LIST(77777), share());
  stand_in_fail("cuMemHostRegister_v2", 100, CUDA_ERROR_OUT_OF_MEMORY);
  int key = key_with(array);
  OK(push_pull(ONE(key, array), ONE(key, array)));
  HOLDS_ONLY(array, all_shares());
  stand_in_fail("cuMemHostRegister_v2", 0, CUDA_SUCCESS);
}

/* A local store's call fails itself, and another's at the next wait. */
static int push_pull_and_wait(int key, NDArrayHandle source, NDArrayHandle output) {
  return push_pull(ONE(key, source), ONE(key, output)) != 0 ? -1 : MXNDArrayWaitToRead(output);
}

TEST(a_failed_call_of_the_driver_fails_its_operation_and_no_other) {
  const char *functions[] = {"cuMemcpyDtoHAsync_v2", "cuEventRecord", "cuEventQuery", "cuMemcpyHtoDAsync_v2"};
  for (size_t i = 0; i < COUNT(functions); i++) {
    NDArrayHandle source = filled(F32, LIST(30000), share()), output = filled(F32, LIST(30000), -1);
    int key = key_with(filled(F32, LIST(30000), 7));
    OK(MXNDArrayWaitAll());
    stand_in_fail(functions[i], 1, CUDA_ERROR_ILLEGAL_ADDRESS);
    FAILS(push_pull_and_wait(key, source, output), "GPU 0", "CUDA error 700");
    HOLDS_ONLY(output, -1);
    /* Only the last has failed after its push. */
    HOLDS_ONLY(pulled(key, LIST(30000)), i == 3 ? all_shares() : 7);
    OK(MXKVStoreBarrier(store()));
    OK(push_pull_and_wait(key, source, output));
    HOLDS_ONLY(output, all_shares());
  }
}

TEST(one_call_sums_the_arrays_of_two_gpus) {
  NDArrayHandle first = VECTOR(1, 2), second;
  OK(MXNDArrayCreate((uint32_t[]){2}, 1, GPU, 1, 0, &second));
  set_values(keep(second), LIST(10, 20));
  int key = key_with(first);
  OK(push_pull(ENTRIES({key, first}, {key, second}), ENTRIES({key, first}, {key, second})));
  HOLDS(second, 11 * workers(), 22 * workers());
  SAME(values_of(first), values_of(second));
  FAILS(MXNDArrayCreate((uint32_t[]){2}, 1, GPU, 2, 0, &second), "GPU 2", "sees 2");
}

TEST(copies_and_their_waits_are_in_the_trace) {
  if (workers() == 1) return;
  CUstream stream = use_new_stream();
  NDArrayHandle array = zeros(F32, LIST(30000));
  int key = key_with(array);
  char file[32];
  snprintf(file, sizeof file, "gpu%d.json", rank());
  OK(push_pull(ONE(key, array), ONE(key, array)));
  OK(MXNDArrayWaitAll());
  OK(MXSetProfilerConfig(1, TEXTS("filename"), TEXTS(file)));
  OK(MXSetProfilerState(1));
  _Atomic unsigned *gate = hold(stream);
  OK(push_pull(ONE(key, array), ONE(key, array)));
  usleep(200000);
  *gate = 1;
  /* Stopping waits for the operation, and for the copy after it. */
  OK(MXSetProfilerState(0));
  EQUAL(count_events_in(file, MATCHING(.cat = "kvscope.gpu_wait", .name = "wait for GPU 0")), 1);
  EQUAL(count_events_in(file, MATCHING(.cat = "kvscope.copy", .name = "copy from GPU 0")), 1);
  EQUAL(count_events_in(file, MATCHING(.cat = "kvscope.copy", .name = "copy to GPU 0")), 1);
}

static void compute_for_long(void *unused) {
  (void)unused;
  usleep(2500000);
}

/* The test sets KVSCOPE_DEADLOCK_TIMEOUT to half a second. */
TEST(a_long_kernel_is_no_deadlock) {
  if (workers() == 1) return;
  NDArrayHandle array = VECTOR(1);
  int key = key_with(array);
  CUstream stream = use_new_stream();
  if (rank() == 0) CUDA(cuLaunchHostFunc(stream, compute_for_long, NULL));
  OK(push_pull_and_wait(key, array, array));
}

/* This frees the store, so it comes last. */
TEST(freeing_the_store_unlocks_its_memory) {
  NDArrayHandle array = filled(F32, LIST(30000), 1);
  key_with(array);
  OK(MXNDArrayWaitAll());
  long locked = stand_in_count("locked bytes");
  free_store();
  CHECK(stand_in_count("locked bytes") <= locked - 120000);
}
