/* Reads the traces of one epoch of the digits example, run with --slow-rank 1 --slow-ms 3. */
#include "trace.h"

enum { STEPS = 22, KEYS = 4 };

TEST(each_worker_has_its_spans) {
  for (const char **path = TEXTS("rank0_w.json", "rank1_w.json", NULL); *path; path++) {
    for (const char **name = TEXTS("data", "forward", "backward", "exchange", NULL); *name; name++) {
      EQUAL(count_events_in(*path, MATCHING(.cat = "kvscope.phase", .name = *name)), STEPS);
    }
    EQUAL(count_events_in(*path, MATCHING(.cat = "kvscope.step")), STEPS);
  }
  EQUAL(count_events_in("rank0_w.json", MATCHING(.cat = "trainer", .name = "evaluate")), 1);
}

TEST(the_slow_rank_sleeps_in_each_step) {
  json_t *trace = load_trace("rank1_w.json");
  for (int step = 0; step < STEPS; step++) {
    CHECK(number_in(nth_event(trace, step, MATCHING(.name = "data")), "dur") > 2900);
  }
  json_decref(trace);
}

TEST(the_servers_have_every_request_between_them) {
  Filter exchanges = {.cat = "request", .op = "pushpull"};
  int first = count_events_in("rank0_s.json", exchanges), second = count_events_in("rank1_s.json", exchanges);
  CHECK(first > 0 && second > 0);
  EQUAL(first + second, 2 * STEPS * KEYS);
}
