/* Pushes and pulls of dense values, on a store with no optimizer. */
#include "store.h"

TEST(the_store_describes_itself) {
  const char *type;
  int worker, server, scheduler, dead;
  OK(MXKVStoreGetType(store(), &type));
  CHECK(strcasecmp(type, store_type()) == 0 && !strpbrk(type, "ABCDEFGHIJKLMNOPQRSTUVWXYZ"));
  EQUAL(workers(), strstr(type, "dist") ? atoi(getenv("DMLC_NUM_WORKER")) : 1);
  CHECK(rank() >= 0 && rank() < workers());
  OK(MXKVStoreIsWorkerNode(&worker));
  OK(MXKVStoreIsServerNode(&server));
  OK(MXKVStoreIsSchedulerNode(&scheduler));
  OK(MXKVStoreGetNumDeadNode(store(), 7, &dead, 60));
  CHECK(worker == 1 && server == 0 && scheduler == 0 && dead == 0);
}

TEST(init_copies_the_value_of_rank_0) {
  NDArrayHandle value = VECTOR(share(), 2);
  int key = key_with(value);
  set_values(value, LIST(9, 9));
  HOLDS(pulled(key, LIST(2)), 1, 2);
}

TEST(the_sum_of_the_pushes_replaces_the_value_in_every_type) {
  const int dtypes[] = {F32, F64, F16, BF16, U8, I8, I32, I64};
  for (size_t i = 0; i < COUNT(dtypes); i++) {
    /* The length is no multiple of any vector's width. */
    List shape = LIST(67);
    int dtype = dtypes[i], key = key_with(filled(dtype, shape, 100));
    NDArrayHandle first = zeros(dtype, shape), second = zeros(dtype, shape);
    OK(push(ENTRIES({key, filled(dtype, shape, share())}, {key, filled(dtype, shape, 4 * share())}), 0));
    OK(pull(ENTRIES({key, first}, {key, second}), 0));
    HOLDS_ONLY(first, 5 * all_shares());
    HOLDS_ONLY(second, 5 * all_shares());
  }
}

TEST(booleans_are_summed_with_or) {
  NDArrayHandle a = array_of(BOOL, LIST(3), LIST(1, 1, 0)), b = array_of(BOOL, LIST(3), LIST(1, 0, 0));
  int key = key_with(a);
  OK(push_pull(ENTRIES({key, a}, {key, b}), ONE(key, b)));
  HOLDS(b, 1, 1, 0);
}

TEST(one_call_may_list_keys_in_any_order_and_repeat_them) {
  int a = unused_key(), b = unused_key();
  OK(init(ENTRIES({b, VECTOR(0, 0)}, {a, VECTOR(0)})));
  OK(push(ENTRIES({a, VECTOR(1)}, {b, VECTOR(10, 20)}, {a, VECTOR(2)}, {b, VECTOR(30, 40)}), 0));
  NDArrayHandle out_a = VECTOR(0), out_b = VECTOR(0, 0);
  OK(pull(ENTRIES({b, out_b}, {a, out_a}), 0));
  HOLDS(out_a, 3 * workers());
  HOLDS(out_b, 40 * workers(), 60 * workers());
}

TEST(push_pull_fills_its_outputs_and_only_reads_its_inputs) {
  int key = key_with(VECTOR(0, 0));
  NDArrayHandle a = VECTOR(1, 2), b = VECTOR(10, 20), out = VECTOR(0, 0);
  OK(push_pull(ENTRIES({key, a}, {key, b}), ENTRIES({key, out}, {key, b})));
  HOLDS(a, 1, 2);
  HOLDS(out, 11 * workers(), 22 * workers());
  HOLDS(b, 11 * workers(), 22 * workers());
}

TEST(an_output_may_overlap_its_input) {
  NDArrayHandle whole = VECTOR(1, 2, 3, 4), front, back;
  OK(MXNDArraySlice(whole, 0, 3, &front));
  OK(MXNDArraySlice(whole, 1, 4, &back));
  int key = key_with(keep(front));
  OK(push_pull(ONE(key, front), ONE(key, keep(back))));
  HOLDS(whole, 1, workers(), 2 * workers(), 3 * workers());
}

TEST(broadcast_gives_everyone_the_value_of_rank_0) {
  int a = unused_key(), b = unused_key();
  NDArrayHandle in_place = VECTOR(5 * share()), first = VECTOR(0, 0), second = VECTOR(0, 0);
  OK(broadcast(ENTRIES({a, VECTOR(share(), 2)}, {b, in_place}), ENTRIES({a, first}, {b, in_place}, {a, second})));
  HOLDS(first, 1, 2);
  HOLDS(second, 1, 2);
  HOLDS(in_place, 5);
}

TEST(scalars_empty_values_and_empty_calls_work) {
  NDArrayHandle scalar = array_of(F32, NOTHING, LIST(share())), empty = zeros(F32, LIST(0, 3));
  int a = key_with(scalar), b = key_with(empty);
  OK(push_pull(ENTRIES({a, scalar}, {b, empty}), ENTRIES({a, scalar}, {b, empty})));
  OK(push((Entries){0, NULL}, 0));
  HOLDS(scalar, all_shares());
  SAME(values_of(empty), NOTHING);
}

TEST(a_value_over_the_big_array_bound_keeps_its_order) {
  ONLY_ON_THE_CPU;
  enum { LENGTH = 1000003 };
  NDArrayHandle array = zeros(I32, LIST(LENGTH));
  int key = key_with(array), factor = (int)share(), total = (int)all_shares();
  OK(MXNDArrayWaitToWrite(array));
  int32_t *data = data_of(array);
  for (int i = 0; i < LENGTH; i++) data[i] = i * factor;
  OK(push_pull(ONE(key, array), ONE(key, array)));
  OK(MXNDArrayWaitToRead(array));
  for (int i = 0; i < LENGTH; i++) EQUAL(data[i], i * total);
}
