/* The process's own profiler and its objects, judged by the files that it writes. */
#include "store.h"
#include "trace.h"

#define FILE_NAME "trace.json"

static ProfileHandle domain, task;

static void start(const char *key, const char *value) {
  OK(MXSetProfilerConfig(2, TEXTS("filename", key), TEXTS(FILE_NAME, value)));
  OK(MXProfileCreateDomain("tests", &domain));
  OK(MXProfileCreateTask(domain, "task", &task));
  OK(MXSetProfilerState(1));
}

static json_t *stop(void) {
  OK(MXProfileDestroyHandle(task));
  OK(MXProfileDestroyHandle(domain));
  OK(MXSetProfilerState(0));
  return load_trace(FILE_NAME);
}

static void run(ProfileHandle span) {
  OK(MXProfileDurationStart(span));
  OK(MXProfileDurationStop(span));
}

static int tasks_in_file(void) { return count_events_in(FILE_NAME, MATCHING(.name = "task")); }

TEST(spans_nest_and_carry_their_names) {
  ProfileHandle frame, event;
  start("profile_api", "0");
  OK(MXProfileCreateFrame(domain, "a \"frame\"\n", &frame));
  OK(MXProfileCreateEvent("\xc3\xa9vent", &event));
  OK(MXProfileDurationStart(frame));
  run(task);
  OK(MXProfileDurationStop(frame));
  run(event);
  run(event);
  OK(MXProfileDestroyHandle(frame));
  OK(MXProfileDestroyHandle(event));
  json_t *trace = stop();
  const json_t *outer = nth_event(trace, 0, MATCHING(.cat = "tests,frame", .name = "a \"frame\"\n"));
  const json_t *inner = nth_event(trace, 0, MATCHING(.cat = "tests", .name = "task"));
  double lead = number_in(inner, "ts") - number_in(outer, "ts");
  CHECK(lead >= 0 && lead + number_in(inner, "dur") <= number_in(outer, "dur") + 0.001);
  EQUAL(count_events(trace, MATCHING(.ph = "X", .cat = "event", .name = "\xc3\xa9vent")), 2);
  json_decref(trace);
}

TEST(counters_and_markers) {
  ProfileHandle counter;
  start("profile_memory", "False");
  OK(MXProfileCreateCounter(domain, "level", &counter));
  OK(MXProfileSetCounter(counter, 10));
  OK(MXProfileAdjustCounter(counter, -15));
  OK(MXProfileDestroyHandle(counter));
  OK(MXProfileSetMarker(domain, "mark", "global"));
  FAILS(MXProfileSetMarker(domain, "mark", "galaxy"), "galaxy");
  json_t *trace = stop();
  const json_t *set = nth_event(trace, 0, MATCHING(.ph = "C", .name = "level"));
  const json_t *adjusted = nth_event(trace, 1, MATCHING(.ph = "C", .name = "level"));
  EQUAL(number_in(json_object_get(set, "args"), "value"), 10);
  EQUAL(number_in(json_object_get(adjusted, "args"), "value"), -5);
  EQUAL(count_events(trace, MATCHING(.name = "mark")), 1);
  CHECK(has_text(nth_event(trace, 0, MATCHING(.ph = "i", .name = "mark")), "s", "g"));
  json_decref(trace);
}

TEST(the_file_is_complete_after_each_pause_dump_and_stop) {
  start("continuous_dump", "false");
  EQUAL(tasks_in_file(), 0);
  run(task);
  OK(MXProfilePause(1));
  EQUAL(tasks_in_file(), 1);
  run(task);
  OK(MXProcessProfilePause(0, 0, NULL));
  run(task);
  OK(MXDumpProcessProfile(0, 0, NULL));
  EQUAL(tasks_in_file(), 2);
  run(task);
  OK(MXDumpProfile(1));
  run(task);
  json_decref(stop());
  EQUAL(tasks_in_file(), 3);
}

TEST(a_span_counts_only_if_the_profiler_ran_throughout) {
  start("profile_api", "0");
  OK(MXProfileDurationStop(task));
  OK(MXProfileDurationStart(task));
  OK(MXProfilePause(1));
  OK(MXProfilePause(0));
  OK(MXProfileDurationStop(task));
  json_decref(stop());
  EQUAL(tasks_in_file(), 0);
}

TEST(requests_are_always_recorded_and_calls_and_memory_if_asked) {
  for (int api = 0; api <= 1; api++) {
    start(api ? "profile_memory" : "profile_api", "FALSE");
    int key = key_with(VECTOR(1, 2, 3));
    OK(push(ONE(key, VECTOR(1, 1, 1)), 0));
    json_t *trace = stop();
    const json_t *request = nth_event(trace, 0, MATCHING(.cat = "request", .op = "push"));
    EQUAL(number_in(json_object_get(request, "args"), "bytes"), 12);
    EQUAL(count_events(trace, MATCHING(.cat = "MXNET_C_API", .name = "MXNDArrayCreateEx")), api ? 2 : 0);
    EQUAL(count_events(trace, MATCHING(.ph = "C", .cat = "Device Storage")), api ? 0 : 2);
    json_decref(trace);
  }
}

TEST(a_refused_call_leaves_the_capture_running) {
  start("profile_all", "True");
  FAILS(MXSetProfilerConfig(1, TEXTS("file_name"), TEXTS("a")), "file_name");
  FAILS(MXSetProfilerConfig(1, TEXTS("profile_all"), TEXTS("yes")), "profile_all", "yes");
  FAILS(MXSetProfilerConfig(1, TEXTS("filename"), TEXTS(FILE_NAME "/inside")), FILE_NAME "/inside");
  FAILS(MXSetProfilerConfig(1, TEXTS("profile_process"), TEXTS("server")), "distributed store");
  FAILS(MXSetProfilerState(2), "state is 2");
  FAILS(MXSetProcessProfilerState(0, 7, NULL), "7");
  FAILS(MXKVStoreSetServerProfilerState(store(), 1), "local store");
  run(task);
  json_decref(stop());
  EQUAL(tasks_in_file(), 1);
}
