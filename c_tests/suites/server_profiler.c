/* One worker profiles the two servers of a dist_sync job, through each family of functions. */
#include "store.h"
#include "trace.h"

static bool is_profiling(void) { return rank() == workers() - 1; }

/* A whole round, which no worker begins early or is still in afterwards. */
static void play_round(int key) {
  OK(MXKVStoreBarrier(store()));
  OK(push(ONE(key, VECTOR(1)), 0));
  HOLDS(pulled(key, LIST(1)), workers());
  OK(MXKVStoreBarrier(store()));
}

static int sums_in(const char *name) {
  int count = 0;
  for (int server = 0; server < 2; server++) {
    char path[64];
    snprintf(path, sizeof path, "rank%d_%s", server, name);
    count += count_events_in(path, MATCHING(.name = "sum", .peer = "worker0"));
  }
  return count;
}

enum { CONFIG, STATE, PAUSE, DUMP };

static int by_command(int command, const char *argument) {
  char params[64];
  snprintf(params, sizeof params, command == CONFIG ? "filename:%s,profile_all:1" : "%s", argument);
  return MXKVStoreSetServerProfilerCommand(store(), command, params);
}

static int by_function(int command, const char *argument) {
  switch (command) {
    case CONFIG: return MXKVStoreSetServerProfilerConfig(store(), 1, TEXTS("filename"), &argument);
    case STATE: return MXKVStoreSetServerProfilerState(store(), atoi(argument));
    case PAUSE: return MXKVStoreSetServerProfilerPause(store(), atoi(argument));
    default: return MXKVStoreSetServerProfilerDump(store(), atoi(argument));
  }
}

static int by_process(int command, const char *argument) {
  if (command == CONFIG) {
    return MXSetProcessProfilerConfig(2, TEXTS("filename", "profile_process"), TEXTS(argument, "server"), store());
  }
  return (command == STATE   ? MXSetProcessProfilerState
          : command == PAUSE ? MXProcessProfilePause
                             : MXDumpProcessProfile)(atoi(argument), 1, store());
}

/* A round follows each command. `sums` is what the files hold once the command has returned. */
static void check_capture(int (*send)(int, const char *), const char *file) {
  const struct {
    int command;
    const char *argument;
    int sums;
  } script[] = {{CONFIG, file, 0}, {STATE, "1", 0}, {PAUSE, "1", 1}, {PAUSE, "0", 1},
                {DUMP, "0", 2},    {STATE, "0", 3}, {DUMP, "1", 3}};
  int key = key_with(VECTOR(0));
  for (size_t i = 0; i < COUNT(script); i++) {
    if (is_profiling()) {
      OK(send(script[i].command, script[i].argument));
      EQUAL(sums_in(file), script[i].sums);
    }
    play_round(key);
  }
}

TEST(the_command_function) { check_capture(by_command, "command.json"); }
TEST(the_four_short_functions) { check_capture(by_function, "short,12:30.json"); }
TEST(mxnets_process_functions) { check_capture(by_process, "process.json"); }

TEST(statistics_come_from_every_server) {
  int key = key_with(VECTOR(0));
  if (is_profiling()) {
    OK(MXKVStoreSetServerProfilerCommand(store(), CONFIG, "filename:counted.json,aggregate_stats:true"));
    OK(by_function(STATE, "1"));
  }
  play_round(key);
  if (!is_profiling()) return;
  const char *text;
  OK(by_function(STATE, "0"));
  OK(KVScopeGetServerProfileStats(store(), &text, 0, 0, 0, 0));
  CHECK(strstr(text, "server0") && strstr(text, "server1"));
  OK(KVScopeGetServerProfileStats(store(), &text, 1, 1, 0, 0));
  json_t *stats = parsed(text);
  double sums = 0;
  const char *name;
  json_t *server;
  json_object_foreach(stats, name, server) {
    const json_t *row = json_object_get(json_object_get(json_object_get(server, "Time"), "KVStore"), "sum");
    sums += row ? number_in(row, "Count") : 0;
  }
  EQUAL(sums, workers());
  json_decref(stats);
}

TEST(a_refused_command_leaves_the_job_running) {
  int key = key_with(VECTOR(0));
  if (is_profiling()) {
    FAILS(by_command(4, "1"), "command 4");
    FAILS(by_command(STATE, "on"), "\"on\"");
    FAILS(MXKVStoreSetServerProfilerCommand(store(), CONFIG, "filename"), "key:value");
    FAILS(MXKVStoreSetServerProfilerCommand(store(), CONFIG, "colour:red"), "colour");
    FAILS(by_function(CONFIG, "../outside.json"), "server", "KVSCOPE_PROFILE_DIR");
  }
  play_round(key);
}
