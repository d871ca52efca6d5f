/* A request that does not fit its key is refused whole, and the store stays usable. */
#include <string.h>

#include "store.h"

#define SHAPE LIST(2)

static void check_untouched_and_usable(int key) {
  HOLDS(pulled(key, SHAPE), 1, 2);
  OK(MXKVStoreBarrier(store()));
  OK(push(ONE(key, VECTOR(share(), 0)), 0));
  HOLDS(pulled(key, SHAPE), all_shares(), 0);
}

/* Tries `bad` in every kind of transfer, behind an entry that is good. */
static void check_refused(int good_key, Entry bad, const char *cause, const char *detail) {
  NDArrayHandle nines = VECTOR(9, 9);
  Entries entries = ENTRIES({good_key, nines}, bad);
  FAILS(push(entries, 0), cause, detail);
  FAILS(pull(entries, 0), cause, detail);
  FAILS(pull_with_sparse(entries, false), cause, detail);
  FAILS(push_pull(entries, entries), cause, detail);
  HOLDS(nines, 9, 9);
  check_untouched_and_usable(good_key);
}

TEST(an_unknown_key) {
  check_refused(key_with(VECTOR(1, 2)), (Entry){31337, VECTOR(0, 0)}, "31337", "not been initialised");
}

TEST(a_wrong_shape) {
  int key = key_with(VECTOR(1, 2));
  check_refused(key, (Entry){key, VECTOR(0, 0, 0)}, "shape (2)", "(3)");
}

TEST(a_wrong_dtype) {
  int key = key_with(VECTOR(1, 2));
  check_refused(key, (Entry){key, zeros(F64, SHAPE)}, "dtype float32", "float64");
}

TEST(a_handle_that_is_no_usable_array) {
  NDArrayHandle none;
  OK(MXNDArrayCreateNone(&none));
  const struct {
    NDArrayHandle handle;
    const char *cause;
  } cases[] = {{NULL, "null"}, {store(), "a store"}, {keep(none), "MXNDArrayCreateNone"}};
  for (size_t i = 0; i < COUNT(cases); i++) {
    int key = key_with(VECTOR(1, 2));
    check_refused(key, (Entry){key, cases[i].handle}, cases[i].cause, "array");
  }
}

TEST(a_second_init) {
  int key = key_with(VECTOR(1, 2)), fresh = unused_key();
  FAILS(init(ENTRIES({fresh, VECTOR(0)}, {key, VECTOR(0, 0)})), "already");
  FAILS(init(ENTRIES({fresh, VECTOR(0)}, {fresh, VECTOR(0)})), "already");
  OK(init(ONE(fresh, VECTOR(1, 2))));
  check_untouched_and_usable(key);
  check_untouched_and_usable(fresh);
}

TEST(the_other_kind_of_key) {
  NDArrayHandle value = VECTOR(1, 2);
  int key = key_with(value);
  if (has_named_keys()) {
    FAILS(MXKVStorePush(store(), 1, &key, &value, 0), "do not mix");
    FAILS(MXKVStoreInitEx(store(), 1, TEXTS("\xff"), &value), "UTF-8");
  } else {
    FAILS(MXKVStoreInitEx(store(), 1, TEXTS("name"), &value), "do not mix");
    const char *type;
    OK(MXKVStoreGetType(store(), &type));
    if (strstr(type, "dist")) FAILS(init(ONE(-1, value)), "negative");
  }
  check_untouched_and_usable(key);
}

TEST(outputs_that_do_not_match_the_inputs) {
  int key = key_with(VECTOR(1, 2)), other = key_with(VECTOR(1, 2)), fresh = unused_key();
  NDArrayHandle array = VECTOR(9, 9);
  FAILS(push_pull(ONE(key, array), ONE(other, array)), "no output");
  FAILS(broadcast(ONE(fresh, array), ONE(fresh, VECTOR(0))), "shape");
  OK(broadcast(ONE(fresh, VECTOR(1, 2)), ONE(fresh, array)));
  HOLDS(array, 1, 2);
  check_untouched_and_usable(key);
}

TEST(rows_of_a_dense_key_or_into_a_dense_output) {
  int dense = key_with(VECTOR(1, 2)), sparse = key_with(empty_table(SHAPE));
  NDArrayHandle ids = IDS(0), table = empty_table(SHAPE);
  FAILS(pull_rows(ONE(dense, table), &ids), "initialised as dense");
  FAILS(pull_rows(ONE(sparse, VECTOR(0, 0)), &ids), "row-sparse output");
  FAILS(pull_rows(ONE(sparse, table), &table), "dense array");
  FAILS(pull_rows(ONE(sparse, table), NULL), "row_ids", "null");
  check_untouched_and_usable(dense);
}

TEST(a_null_pointer) {
  NDArrayHandle array = VECTOR(1, 2);
  int key = key_with(array);
  FAILS(MXKVStoreInit(store(), 1, NULL, &array), "keys", "null");
  FAILS(MXKVStorePush(store(), 1, &key, NULL, 0), "vals", "null");
  FAILS(MXKVStorePullEx(store(), 1, TEXTS(NULL), &array, 0), "keys[i]", "null");
  FAILS(MXKVStorePushPull(store(), 1, &key, 1, &key, &array, NULL, 0), "outs", "null");
  FAILS(MXKVStoreGetRank(store(), NULL), "ret", "null");
  FAILS(MXKVStoreGetGroupSize(store(), NULL), "ret", "null");
  FAILS(MXKVStoreGetType(store(), NULL), "type", "null");
  FAILS(MXKVStoreGetNumDeadNode(store(), 7, NULL, 0), "number", "null");
  FAILS(MXKVStoreSetUpdater(store(), NULL, NULL), "updater", "null");
  FAILS(MXKVStoreSendCommmandToServers(store(), 9, NULL), "cmd_body", "null");
  FAILS(MXKVStoreSetGradientCompression(store(), 1, TEXTS("type"), NULL), "vals", "null");
  FAILS(MXKVStoreSetServerProfilerCommand(store(), 1, NULL), "params", "null");
  FAILS(MXKVStoreSetServerProfilerConfig(store(), 1, NULL, TEXTS("a")), "keys", "null");
  FAILS(KVScopeGetServerProfileStats(store(), NULL, 0, 0, 0, 0), "out_str", "null");
  FAILS(KVScopeSetOptimizer(store(), NULL, 0, NULL, NULL), "name", "null");
  FAILS(KVScopeUpdateOptimizer(store(), 1, TEXTS("wd"), TEXTS(NULL)), "vals[i]", "null");
  check_untouched_and_usable(key);
}

TEST(a_failure_elsewhere_in_the_library) {
  int key = key_with(VECTOR(1, 2));
  FAILS(MXKVStoreCreate("nccl", &(KVStoreHandle){0}), "unknown store type", "nccl");
  FAILS(MXSetProcessProfilerConfig(1, TEXTS("colour"), TEXTS("red"), store()), "colour");
  FAILS(MXNDArrayCreate((uint32_t[]){2}, 1, GPU, 99, 0, &(NDArrayHandle){0}), "GPU 99");
  FAILS(MXNDArrayFree(store()), "a store");
  check_untouched_and_usable(key);
}
