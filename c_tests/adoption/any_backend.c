/* The interface that every store has. This suite uses nothing else, so it runs on any backend. */
#include "store.h"
#include "trace.h"

TEST(a_store_describes_itself) {
  const char *type, *expected = getenv("EXPECTED_WORKERS");
  int capable = -1;
  OK(MXKVStoreGetType(store(), &type));
  CHECK(strcasecmp(type, store_type()) == 0);
  CHECK(expected && workers() == atoi(expected) && rank() >= 0 && rank() < workers());
  OK(KVScopeIsCapable(store(), "time travel", &capable));
  EQUAL(capable, 0);
}

TEST(broadcast_fills_every_output_with_the_value_of_rank_0) {
  int key = unused_key();
  NDArrayHandle value = VECTOR(share(), 7), first = VECTOR(0, 0), second = VECTOR(0, 0);
  OK(broadcast(ONE(key, value), ENTRIES({key, first}, {key, second})));
  HOLDS(first, 1, 7);
  HOLDS(second, 1, 7);
  HOLDS(value, share(), 7);
}

TEST(pushpull_sums_over_values_and_workers) {
  const int dtypes[] = {F32, F64, U8, I8, I32, I64};
  for (size_t i = 0; i < COUNT(dtypes); i++) {
    List shape = LIST(3, 67);
    int key = unused_key();
    NDArrayHandle a = filled(dtypes[i], shape, share()), b = filled(dtypes[i], shape, 4 * share());
    NDArrayHandle out = zeros(dtypes[i], shape);
    OK(broadcast(ONE(key, out), ONE(key, out)));
    OK(push_pull(ENTRIES({key, a}, {key, b}), ENTRIES({key, out}, {key, b})));
    HOLDS_ONLY(a, share());
    HOLDS_ONLY(out, 5 * all_shares());
    HOLDS_ONLY(b, 5 * all_shares());
  }
}

TEST(allreduce_is_pushpull) {
  int key = unused_key();
  char digits[16];
  const char *name = digits;
  snprintf(digits, sizeof digits, "%d", key);
  NDArrayHandle value = VECTOR(share()), out = VECTOR(0);
  OK(broadcast(ONE(key, out), ONE(key, out)));
  OK(has_named_keys() ? KVScopeAllreduceEx(store(), 1, &name, 1, &name, &value, &out, 0)
                      : KVScopeAllreduce(store(), 1, &key, 1, &key, &value, &out, 0));
  HOLDS(out, all_shares());
}

TEST(an_output_that_does_not_fit_is_refused_and_the_store_goes_on) {
  int key = unused_key();
  NDArrayHandle value = VECTOR(1, 2), out = VECTOR(0, 0);
  FAILS(broadcast(ONE(key, value), ONE(key, VECTOR(0))), "shape");
  OK(broadcast(ONE(key, value), ONE(key, out)));
  FAILS(push_pull(ONE(key, value), ONE(key, zeros(F64, LIST(2)))), "dtype");
  OK(push_pull(ONE(key, value), ONE(key, out)));
  HOLDS(out, workers(), 2 * workers());
}

TEST(every_backend_is_profiled) {
  char file[32], name[32];
  int key = unused_key();
  NDArrayHandle value = VECTOR(1);
  snprintf(file, sizeof file, "trace%d.json", rank());
  snprintf(name, sizeof name, "pushpull %d", key);
  OK(broadcast(ONE(key, value), ONE(key, value)));
  OK(MXSetProfilerConfig(1, TEXTS("filename"), TEXTS(file)));
  OK(MXSetProfilerState(1));
  for (int step = 0; step < 3; step++) OK(push_pull(ONE(key, value), ONE(key, value)));
  OK(MXSetProfilerState(0));
  EQUAL(count_events_in(file, MATCHING(.cat = "request", .name = name)), 3);
  /* A backend's calls block. Those of kvscope's own distributed store return at once. */
  int blocked = count_events_in(file, MATCHING(.cat = "kvscope.blocked", .name = "store"));
  if (strncmp(store_type(), "dist", 4) != 0) EQUAL(blocked, workers() > 1 ? 3 : 0);
}

/* An optimizer stays set, so this comes last. */
TEST(a_store_has_an_optimizer_exactly_if_it_says_so) {
  int capable, key = unused_key();
  OK(KVScopeIsCapable(store(), "Optimizer", &capable));
  if (!capable) {
    FAILS(KVScopeSetOptimizer(store(), "sgd", 0, NULL, NULL), "backend", "optimizer");
    FAILS(KVScopeSaveCheckpoint(store(), "state"), "backend", "save");
    FAILS(push(ONE(key, VECTOR(1)), 0), "backend", "push or pull alone");
    FAILS(MXKVStoreBarrier(store()), "backend", "barrier");
    return;
  }
  NDArrayHandle weights = VECTOR(10);
  OK(KVScopeSetOptimizer(store(), "sgd", 1, TEXTS("learning_rate"), TEXTS("0.5")));
  OK(broadcast(ONE(key, weights), ONE(key, weights)));
  OK(push_pull(ONE(key, VECTOR(2)), ONE(key, weights)));
  HOLDS(weights, 10 - workers());
}
