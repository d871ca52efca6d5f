/* Arrays on a GPU, and their order against the program's streams. It runs on a real driver too. */
#include <unistd.h>

#include "dlpack.h"
#include "work.h"

/* A local store works on its caller's thread, so its calls wait for the stream. */
static bool works_in_the_background(void) { return strncmp(store_type(), "dist", 4) == 0; }

static int device_of(NDArrayHandle array) {
  int type, id;
  OK(MXNDArrayGetContext(array, &type, &id));
  return type;
}

TEST(a_new_array_is_zeros_and_the_threads_context_is_left_alone) {
  NDArrayHandle array = zeros(F32, LARGE);
  CUcontext context;
  CUDA(cuCtxGetCurrent(&context));
  CHECK(!context && device_of(array) == GPU);
  EQUAL(peek(array), 0);
}

TEST(copies_to_and_from_the_host_follow_the_streams_work) {
  CUstream stream = use_new_stream();
  NDArrayHandle array = zeros(F32, LIST(3));
  fill(stream, array, 5);
  HOLDS_ONLY(array, 5);
  fill(stream, array, 6);
  set_values(array, LIST(1, 2, 3));
  CUDA(cuStreamSynchronize(stream));
  EQUAL(peek(array), 3);
}

TEST(each_step_sums_what_its_streams_have_computed) {
  CUstream streams[] = {use_new_stream(), use_new_stream(), use_new_stream()};
  NDArrayHandle arrays[] = {zeros(F32, LARGE), zeros(F32, LIST(30000)), zeros(F32, LIST(5))};
  int keys[] = {key_with(arrays[0]), key_with(arrays[1]), key_with(arrays[2])};
  for (int step = 1; step <= 5; step++) {
    for (int i = 0; i < 3; i++) {
      OK(KVScopeSetStream(0, streams[i]));
      /* The value that counts comes late. */
      for (int k = 5; k >= 0; k--) fill(streams[i], arrays[i], (step + i) * share() + k);
      OK(push_pull(ONE(keys[i], arrays[i]), ONE(keys[i], arrays[i])));
    }
    for (int i = 0; i < 3; i++) {
      OK(MXNDArrayWaitToRead(arrays[i]));
      EQUAL(peek(arrays[i]), (step + i) * all_shares());
    }
  }
  HOLDS_ONLY(arrays[0], 5 * all_shares());
}

TEST(calls_return_while_the_stream_is_held_up_and_touch_nothing_before_it_goes_on) {
  if (!works_in_the_background()) return;
  CUstream stream = use_new_stream();
  NDArrayHandle source = zeros(F32, LARGE), output = zeros(F32, LARGE), other = zeros(F32, LARGE);
  int key = key_with(source), other_key = key_with(filled(F32, LARGE, 8));
  /* This leaves page-locked memory for three mirrors. Locking more may wait for a real GPU. */
  OK(push_pull(ONE(key, source), ENTRIES({key, output}, {key, other})));
  OK(MXNDArrayWaitAll());

  _Atomic unsigned *gate = hold(stream);
  fill(stream, source, share());
  fill(stream, other, -1);
  OK(pull(ONE(other_key, other), 0));
  OK(push_pull(ONE(key, source), ONE(key, output)));
  usleep(50000);
  CHECK(peek(output) == 0 && peek(other) == 0);
  *gate = 1;
  OK(MXNDArrayWaitAll());
  CHECK(peek(output) == all_shares() && peek(other) == 8);
}

TEST(a_stream_that_is_held_up_delays_no_other) {
  if (!works_in_the_background()) return;
  CUstream idle = use_new_stream(), held = use_new_stream();
  NDArrayHandle slow = VECTOR(1), quick = VECTOR(2);
  int slow_key = key_with(slow), quick_key = key_with(quick);
  _Atomic unsigned *gate = hold(held);
  OK(push_pull(ONE(slow_key, slow), ONE(slow_key, slow)));
  OK(KVScopeSetStream(0, idle));
  OK(push_pull(ONE(quick_key, quick), ONE(quick_key, quick)));
  HOLDS(quick, 2 * workers());
  /* Nor does a call that was refused keep its array waiting. */
  OK(KVScopeSetStream(0, held));
  FAILS(push(ONE(unused_key(), quick), 0), "initialised");
  OK(MXNDArrayWaitToWrite(quick));
  *gate = 1;
  HOLDS(slow, workers());
}

TEST(a_source_is_free_once_it_has_been_copied) {
  CUstream stream = use_new_stream(), other = use_new_stream();
  NDArrayHandle array = zeros(F32, LARGE);
  int key = key_with(array);
  OK(KVScopeSetStream(0, stream));
  for (int k = 5; k >= 0; k--) fill(stream, array, share() + k);
  OK(push(ONE(key, array), 0));
  OK(MXNDArrayWaitToWrite(array));
  fill(other, array, -1);
  CUDA(cuStreamSynchronize(other));
  HOLDS_ONLY(pulled(key, LARGE), all_shares());
}

TEST(a_backlog_on_one_array_keeps_its_order) {
  NDArrayHandle array = filled(F32, LIST(30000), 1);
  int key = key_with(array);
  double expected = 1;
  for (int round = 0; round < 12; round++, expected *= workers()) OK(push_pull(ONE(key, array), ONE(key, array)));
  HOLDS_ONLY(array, expected);
}

TEST(views_of_one_array_go_in_one_call_beside_host_arrays) {
  NDArrayHandle flat = VECTOR(1, 2, 3, 4, 5), front, back;
  OK(MXNDArraySlice(flat, 0, 2, &front));
  OK(MXNDArraySlice(flat, 3, 5, &back));
  keep(front), keep(back);
  array_device = PINNED;
  NDArrayHandle pinned = VECTOR(10, 20);
  array_device = GPU;
  int a = key_with(front), b = key_with(back), n = workers();
  OK(push_pull(ENTRIES({a, front}, {a, pinned}, {b, back}), ENTRIES({a, front}, {b, back}, {b, pinned})));
  HOLDS(flat, 11 * n, 22 * n, 3, 4 * n, 5 * n);
  HOLDS(pinned, 4 * n, 5 * n);
  CHECK(device_of(front) == GPU && device_of(pinned) == PINNED);
}

TEST(a_tables_parts_come_and_go_on_the_gpu) {
  NDArrayHandle table = table_of(LIST(9, 1), LIST(2, 7), LIST(20, 70)), rows;
  OK(MXNDArrayGetDataNDArray(table, &rows));
  CHECK(device_of(keep(rows)) == GPU && peek(rows) == 70);
  FAILS(MXNDArrayGetData(table, &(void *){0}), "no address on the GPU");
}

static void take_back(Tensor *tensor) { ++*(_Atomic int *)tensor->context; }

TEST(dlpack_takes_and_gives_the_gpus_memory) {
  CUstream stream = use_new_stream();
  CUdeviceptr memory;
  CUDA(cuMemAlloc(&memory, 64));
  _Atomic int returns = 0;
  Tensor tensor = {(void *)memory, GPU, 0, 1, 2, 32, 1, (int64_t[]){4}, NULL, 16, &returns, take_back}, *exported;
  NDArrayHandle array;
  OK(MXNDArrayFromDLPack(&tensor, &array));
  fill(stream, array, share());
  int key = key_with(array);
  OK(push_pull(ONE(key, array), ONE(key, array)));
  HOLDS_ONLY(array, all_shares());
  OK(MXNDArrayToDLPack(array, (DLManagedTensorHandle *)&exported));
  CHECK(exported->device_type == GPU && (CUdeviceptr)exported->data + exported->byte_offset == memory + 16);
  OK(MXNDArrayFree(array));
  OK(MXNDArrayWaitAll());
  EQUAL(returns, 0);
  OK(MXNDArrayCallDLPackDeleter(exported));
  EQUAL(returns, 1);
  CUDA(cuMemFree(memory));
}

TEST(a_checkpoint_holds_what_was_pushed_from_the_gpu) {
  CUstream stream = use_new_stream();
  NDArrayHandle array = zeros(F32, LIST(30000));
  int key = key_with(array);
  fill(stream, array, share());
  OK(push(ONE(key, array), 0));
  if (rank() == 0) OK(KVScopeSaveCheckpoint(store(), "gpu.safetensors"));
  OK(MXKVStoreBarrier(store()));
  OK(push(ONE(key, zeros(F32, LIST(30000))), 0));
  if (rank() == 0) OK(KVScopeLoadCheckpoint(store(), "gpu.safetensors"));
  OK(MXKVStoreBarrier(store()));
  HOLDS_ONLY(pulled(key, LIST(30000)), all_shares());
}

TEST(a_stream_that_captures_a_graph_is_refused_and_others_go_on) {
  CUstream stream = use_new_stream();
  NDArrayHandle array = VECTOR(1);
  int key = key_with(array);
  CUstream other = use_new_stream();
  CUDA(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  OK(push_pull(ONE(key, array), ONE(key, array)));
  OK(MXNDArrayWaitToRead(array));
  OK(KVScopeSetStream(0, stream));
  FAILS(push(ONE(key, array), 0), "CUDA graph");
  OK(KVScopeSetStream(0, other));
  CUDA(cuStreamEndCapture(stream, &(CUgraph){0}));
  FAILS(KVScopeSetStream(-1, NULL), "-1");
}

TEST(a_gpu_that_is_full_is_an_error) {
  EQUAL(MXNDArrayCreateEx64((int64_t[]){1LL << 42}, 1, GPU, 0, 0, F32, &(NDArrayHandle){0}), -1);
  CHECK(KVScopeGetLastErrorKind() == KVSCOPE_ERROR_EXHAUSTED && strstr(MXGetLastError(), "GPU 0"));
  HOLDS(VECTOR(1, 2), 1, 2);
}
