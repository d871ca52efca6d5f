/* The order of asynchronous operations, in a dist_sync job of two or more workers.
 *
 * A barrier does not wait for transfers. So the tests keep a round open, without any timing, by
 * having the other workers push only after a barrier that rank 0 enters with its calls issued. */
#include "store.h"

#define TABLE LIST(4, 1)

static void let_rank_0_go_first(void) {
  CHECK(workers() > 1);
  if (rank() != 0) OK(MXKVStoreBarrier(store()));
}

static void let_the_others_follow(void) {
  if (rank() == 0) OK(MXKVStoreBarrier(store()));
}

TEST(calls_return_before_their_round_ends_and_a_pull_waits_for_it) {
  int key = key_with(VECTOR(-1));
  let_rank_0_go_first();
  OK(push(ONE(key, VECTOR(share())), 0));
  NDArrayHandle out = pulled(key, LIST(1));
  let_the_others_follow();
  HOLDS(out, all_shares());
}

TEST(a_push_reads_what_an_earlier_pull_writes_whatever_their_priorities) {
  int first = key_with(VECTOR(0)), second = key_with(VECTOR(0));
  NDArrayHandle link = VECTOR(-1);
  let_rank_0_go_first();
  OK(push(ONE(first, VECTOR(share())), -5));
  OK(pull(ONE(first, link), -5));
  OK(push(ONE(second, link), 5));
  NDArrayHandle out = pulled(second, LIST(1));
  let_the_others_follow();
  HOLDS(out, all_shares() * workers());
}

TEST(a_pull_does_not_overwrite_what_an_earlier_push_has_yet_to_read) {
  int busy = key_with(VECTOR(0)), idle = key_with(VECTOR(500));
  NDArrayHandle array = VECTOR(share());
  let_rank_0_go_first();
  OK(push(ONE(busy, VECTOR(0)), 0));
  OK(push(ONE(busy, array), 0));
  OK(pull(ONE(idle, array), 9));
  let_the_others_follow();
  HOLDS(array, 500);
  HOLDS(pulled(busy, LIST(1)), all_shares());
}

TEST(each_pull_of_a_queue_sees_its_own_round) {
  int key = key_with(VECTOR(0));
  ONLY_ON_THE_CPU;
  NDArrayHandle outs[20];
  let_rank_0_go_first();
  for (int round = 0; round < (int)COUNT(outs); round++) {
    OK(push(ONE(key, VECTOR(round * share())), round));
    OK(pull(ONE(key, outs[round] = VECTOR(-1)), round));
  }
  let_the_others_follow();
  OK(MXNDArrayWaitAll());
  for (size_t round = 0; round < COUNT(outs); round++) EQUAL(*(float *)data_of(outs[round]), round * all_shares());
}

TEST(an_open_round_holds_up_no_other_key) {
  int busy = key_with(VECTOR(0)), idle = key_with(VECTOR(7));
  let_rank_0_go_first();
  OK(push(ONE(busy, VECTOR(1)), 0));
  HOLDS(pulled(idle, LIST(1)), 7);
  let_the_others_follow();
  HOLDS(pulled(busy, LIST(1)), workers());
}

TEST(a_view_shares_its_arrays_place_and_may_be_freed_in_flight) {
  NDArrayHandle whole = VECTOR(share(), -1), in, out;
  OK(MXNDArrayAt(whole, 0, &in));
  OK(MXNDArrayAt(whole, 1, &out));
  int key = key_with(in);
  let_rank_0_go_first();
  OK(push(ONE(key, in), 0));
  OK(pull(ONE(key, out), 0));
  OK(MXNDArrayFree(in));
  OK(MXNDArrayFree(out));
  let_the_others_follow();
  HOLDS(whole, share(), all_shares());
}

TEST(writing_an_array_waits_for_the_push_that_reads_it) {
  ONLY_ON_THE_CPU;
  List shape = LIST(200000);
  NDArrayHandle array = filled(F32, shape, share());
  int key = key_with(array);
  OK(push(ONE(key, array), 0));
  OK(push(ONE(key, array), 0));
  OK(MXNDArrayWaitToWrite(array));
  memset(data_of(array), 0, 200000 * sizeof(float));
  HOLDS_ONLY(pulled(key, shape), all_shares());
}

TEST(a_failed_pull_surfaces_once_at_its_output) {
  int key = key_with(table_of(TABLE, LIST(1), LIST(5)));
  NDArrayHandle out = empty_table(TABLE);
  OK(pull_rows(ONE(key, out), (NDArrayHandle[]){IDS(4)}));
  FAILS(MXNDArrayWaitToRead(out), "row 4");
  OK(MXNDArrayWaitAll());
  OK(pull_rows(ONE(key, out), (NDArrayHandle[]){IDS(1)}));
  SAME(rows_of(out), LIST(5));
}

TEST(a_failed_push_surfaces_once_at_the_next_pull_or_else_at_wait_all) {
  int key = key_with(table_of(TABLE, LIST(1), LIST(5)));
  NDArrayHandle malformed = table_of(TABLE, LIST(2, 0), LIST(1, 1));
  OK(push(ONE(key, malformed), 0));
  FAILS(MXNDArraySyncCopyToCPU(pulled(key, TABLE), (float[4]){0}, 4), "ascend");
  OK(MXNDArrayWaitAll());
  OK(push(ONE(key, malformed), 0));
  FAILS(MXNDArrayWaitAll(), "ascend");
  HOLDS(pulled(key, TABLE), 0, 5, 0, 0);
}

TEST(a_worker_cannot_serve) {
  int key = key_with(VECTOR(3));
  FAILS(MXKVStoreRunServer(store(), NULL, NULL), "DMLC_ROLE");
  HOLDS(pulled(key, LIST(1)), 3);
}
