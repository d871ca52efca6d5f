/* A program that makes up a new name for each object must not make the library grow. */
#include <malloc.h>
#include <unistd.h>

#include "trace.h"

/* Each step names six objects. Keeping their names would take over 100 bytes each. */
enum { STEPS = 50000, STEPS_PER_FLUSH = 500, SLACK_BYTES = 1 << 20 };

static double heap_bytes(void) {
  struct mallinfo2 heap = mallinfo2();
  return (double)(heap.uordblks + heap.hblkhd);
}

static const char *named(const char *kind, int step) {
  static char name[64];
  snprintf(name, sizeof name, "%s %d", kind, step);
  return name;
}

static void run_step(int step) {
  ProfileHandle domain, spans[3], counter;
  OK(MXProfileCreateDomain(named("domain", step), &domain));
  OK(MXProfileCreateTask(domain, named("task", step), &spans[0]));
  OK(MXProfileCreateFrame(domain, named("frame", step), &spans[1]));
  OK(MXProfileCreateEvent(named("event", step), &spans[2]));
  OK(MXProfileCreateCounter(domain, named("counter", step), &counter));
  OK(MXProfileSetMarker(domain, named("marker", step), "thread"));
  OK(MXProfileDestroyHandle(domain));
  for (size_t i = 0; i < COUNT(spans); i++) {
    OK(MXProfileDurationStart(spans[i]));
    OK(MXProfileDurationStop(spans[i]));
    OK(MXProfileDestroyHandle(spans[i]));
  }
  OK(MXProfileSetCounter(counter, (uint64_t)step));
  OK(MXProfileDestroyHandle(counter));
}

static void run_steps(int first, int count, bool flushing) {
  for (int step = first; step < first + count; step++) {
    run_step(step);
    if (flushing && (step + 1) % STEPS_PER_FLUSH == 0) OK(MXDumpProfile(0));
  }
}

static void check_no_growth(bool flushing) {
  run_steps(0, 2 * STEPS_PER_FLUSH, flushing);
  double before = heap_bytes();
  CHECK(before > 0);
  run_steps(2 * STEPS_PER_FLUSH, STEPS, flushing);
  double growth = heap_bytes() - before;
  if (growth > SLACK_BYTES) fail_at(HERE, "the heap grew by %.0f bytes", growth);
}

static void start(const char *file, const char *aggregate) {
  OK(MXSetProfilerConfig(3, TEXTS("filename", "aggregate_stats", "continuous_dump"), TEXTS(file, aggregate, "0")));
  OK(MXSetProfilerState(1));
}

TEST(nothing_is_kept_while_the_profiler_is_off) { check_no_growth(false); }

TEST(nothing_is_kept_after_a_flush) {
  start("/dev/null", "0");
  check_no_growth(true);
  OK(MXSetProfilerState(0));
}

/* These events are too few to cause a flush by themselves. If nothing comes, the test times out. */
TEST(many_unused_names_cause_a_flush) {
  start("woken.json", "0");
  usleep(100000); /* Starting wakes the profiler's thread once. */
  run_steps(0, 2000, false);
  while (count_events_in("woken.json", MATCHING(.name = "task 1000")) == 0) usleep(10000);
  OK(MXSetProfilerState(0));
}

/* Flushes come both from here and from the profiler's thread, which many unused names wake. */
TEST(events_and_statistics_keep_their_names_while_others_are_freed) {
  enum { COUNTED = 8000 };
  ProfileHandle kept;
  OK(MXProfileCreateEvent("event 0", &kept));
  start("names.json", "1");
  OK(MXProfileDurationStart(kept));
  OK(MXProfileDurationStop(kept));
  run_steps(0, COUNTED / 4, true);
  run_steps(COUNTED / 4, COUNTED - COUNTED / 4, false);
  OK(MXProfileDurationStart(kept));
  OK(MXProfileDurationStop(kept));
  OK(MXProfileDestroyHandle(kept));
  OK(MXSetProfilerState(0));

  const char *text;
  OK(MXAggregateProfileStatsPrintEx(&text, 1, 1, 0, 0));
  json_t *trace = load_trace("names.json"), *stats = parsed(text), *event;
  const json_t *rows = json_object_get(stats, "Time");
  const char **kinds = TEXTS("marker", "task", "frame", "event", "counter");
  int seen = 0;
  size_t index;
  json_array_foreach(json_object_get(trace, "traceEvents"), index, event) {
    if (has_text(event, "ph", "M") || has_text(event, "name", "event 0")) continue;
    seen += seen == 3;
    if (!has_text(event, "name", named(kinds[seen % 5], seen / 5))) fail_at(HERE, "event %d is misnamed", seen);
    if (seen % 5 == 4) {
      CHECK(has_text(event, "cat", named("domain", seen / 5)));
      const json_t *domain = json_object_get(rows, named("domain", seen / 5));
      EQUAL(number_in(json_object_get(domain, named("counter", seen / 5)), "Max"), seen / 5 / 1000.0);
    }
    seen++;
  }
  EQUAL(seen, 5 * COUNTED);
  EQUAL(count_events(trace, MATCHING(.name = "event 0")), 3);
  json_decref(trace);
  json_decref(stats);
}
