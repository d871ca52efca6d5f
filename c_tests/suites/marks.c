/* Steps, phases and spans with the program's own times, judged by the trace. */
#include <pthread.h>

#include "trace.h"

#define FILE_NAME "marks.json"
#define STEPS MATCHING(.cat = "kvscope.step")
#define PHASES MATCHING(.cat = "kvscope.phase")

static void start(void) {
  OK(MXSetProfilerConfig(2, TEXTS("filename", "aggregate_stats"), TEXTS(FILE_NAME, "1")));
  OK(MXSetProfilerState(1));
}

static json_t *stop(void) {
  OK(MXSetProfilerState(0));
  return load_trace(FILE_NAME);
}

static uint64_t now(void) {
  uint64_t time = 1;
  OK(KVScopeGetProfilerTime(&time));
  return time;
}

static double start_of(const json_t *event) { return number_in(event, "ts"); }
static double end_of(const json_t *event) { return start_of(event) + number_in(event, "dur"); }
static bool same_time(double a, double b) { return a - b < 0.0015 && b - a < 0.0015; }

static void on_another_thread(void *(*work)(void *), void *argument) {
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, work, argument) == 0 && pthread_join(thread, NULL) == 0);
}

/* The process has marked no step before this test. */
TEST(steps_are_counted_even_while_nothing_records) {
  for (int step = 0; step <= 2; step++) OK(KVScopeMarkStep());
  start();
  for (int step = 3; step <= 5; step++) OK(KVScopeMarkStep());
  json_t *trace = stop();
  EQUAL(count_events(trace, STEPS), 2);
  const json_t *first = nth_event(trace, 0, STEPS), *second = nth_event(trace, 1, STEPS);
  CHECK(has_text(first, "name", "step 4") && has_text(second, "name", "step 5"));
  CHECK(same_time(end_of(first), start_of(second)));
  json_decref(trace);

  const char *text;
  OK(MXAggregateProfileStatsPrintEx(&text, 1, 1, 0, 0));
  json_t *statistics = parsed(text);
  const json_t *rows = json_object_get(json_object_get(statistics, "Time"), "kvscope.step");
  EQUAL(json_object_size(rows), 1);
  EQUAL(number_in(json_object_get(rows, "step"), "Count"), 2);
  json_decref(statistics);
}

TEST(a_phase_lasts_until_the_next_one_or_the_end_of_the_step) {
  OK(KVScopeMarkPhase("too early"));
  start();
  OK(KVScopeMarkStep());
  OK(KVScopeMarkPhase("data"));
  FAILS(KVScopeMarkPhase("\xff"), "UTF-8");
  OK(KVScopeMarkPhase("forward"));
  OK(KVScopeMarkPhase(NULL));
  OK(KVScopeMarkPhase(NULL));
  OK(KVScopeMarkPhase("backward"));
  OK(KVScopeMarkStep());
  OK(KVScopeMarkPhase("never ended"));
  json_t *trace = stop();
  OK(KVScopeMarkPhase(NULL));
  EQUAL(count_events(trace, PHASES), 3);
  const json_t *data = nth_event(trace, 0, PHASES), *forward = nth_event(trace, 1, PHASES);
  const json_t *backward = nth_event(trace, 2, PHASES), *step = nth_event(trace, 0, STEPS);
  CHECK(has_text(data, "name", "data") && has_text(forward, "name", "forward"));
  CHECK(same_time(end_of(data), start_of(forward)) && end_of(forward) < start_of(backward));
  CHECK(start_of(step) <= start_of(data) && same_time(end_of(backward), end_of(step)));
  EQUAL(number_in(backward, "tid"), number_in(step, "tid"));
  json_decref(trace);
}

static void *load(void *unused) {
  OK(KVScopeMarkPhase("data"));
  OK(KVScopeMarkPhase("open when the thread ends"));
  return unused;
}

TEST(each_thread_has_its_own_phase) {
  start();
  OK(KVScopeMarkPhase("forward"));
  on_another_thread(load, NULL);
  OK(KVScopeMarkPhase(NULL));
  json_t *trace = stop();
  const json_t *data = nth_event(trace, 0, MATCHING(.name = "data"));
  const json_t *forward = nth_event(trace, 0, MATCHING(.name = "forward"));
  CHECK(start_of(forward) < start_of(data) && end_of(data) < end_of(forward));
  json_decref(trace);
}

static void *finish(void *began) {
  OK(KVScopeRecordSpan("mine", "across threads", *(uint64_t *)began, now()));
  return NULL;
}

TEST(a_span_may_end_on_another_thread) {
  EQUAL(now(), 0);
  start();
  uint64_t began = now();
  OK(KVScopeMarkPhase("inside"));
  OK(KVScopeMarkPhase(NULL));
  on_another_thread(finish, &began);
  json_t *trace = stop();
  const json_t *span = nth_event(trace, 0, MATCHING(.ph = "X", .cat = "mine", .name = "across threads"));
  const json_t *inside = nth_event(trace, 0, PHASES);
  CHECK(start_of(span) < start_of(inside) && end_of(inside) < end_of(span));
  json_decref(trace);
}

TEST(times_that_the_clock_cannot_have_given_record_nothing) {
  start();
  uint64_t stale = now();
  json_decref(stop());
  start();
  uint64_t first = now(), second = now();
  const uint64_t pairs[][2] = {{0, second},     {first, 0},          {1, second},
                               {stale, second}, {second + 1, first}, {first, UINT64_MAX},
                               {UINT64_MAX, UINT64_MAX}};
  for (size_t i = 0; i < COUNT(pairs); i++) OK(KVScopeRecordSpan("mine", "wrong", pairs[i][0], pairs[i][1]));
  OK(KVScopeRecordSpan("mine", "right", first, second));
  FAILS(KVScopeRecordSpan(NULL, "name", first, second), "category", "null");
  FAILS(KVScopeRecordSpan("mine", NULL, first, second), "name", "null");
  FAILS(KVScopeGetProfilerTime(NULL), "out", "null");
  json_t *trace = stop();
  EQUAL(count_events(trace, MATCHING(.cat = "mine")), 1);
  EQUAL(count_events(trace, MATCHING(.name = "right")), 1);
  json_decref(trace);
}
