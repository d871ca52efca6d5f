/* Two workers profile themselves and two servers. Once rank 0 has stopped its profilers, all four
 * files must be JSON, with no dump and no barrier. */
#include "store.h"
#include "trace.h"

enum { SIDE = 1200, ROUNDS = 10 };

static int pushes(const json_t *trace, const char *peer) {
  return count_events(trace, MATCHING(.cat = "request", .op = "push", .key = "99", .peer = peer)) +
         count_events(trace, MATCHING(.cat = "request", .op = "pushpull", .key = "99", .peer = peer));
}

static json_t *trace_of(const char *role, int number) {
  char path[64], node[32];
  snprintf(path, sizeof path, "rank%d_%s.json", number, role);
  snprintf(node, sizeof node, "%s%d", role, number);
  json_t *trace = load_trace(path);
  CHECK(has_text(json_object_get(trace, "kvscope"), "node", node));
  return trace;
}

static void check_traces(void) {
  /* Rank 1 may not have stopped yet, so its file need only be whole. It is read first, while it is
   * most likely to be changing. */
  json_decref(trace_of("worker", 1));
  json_t *own = trace_of("worker", 0);
  EQUAL(pushes(own, "server0"), ROUNDS);
  EQUAL(pushes(own, "server1"), ROUNDS);
  json_decref(own);
  for (int server = 0; server < 2; server++) {
    json_t *trace = trace_of("server", server);
    EQUAL(pushes(trace, "worker0"), ROUNDS);
    EQUAL(pushes(trace, "worker1"), ROUNDS);
    for (const char **phase = TEXTS("receive", "wait", "sum", "update", "reply", NULL); *phase; phase++) {
      CHECK(count_events(trace, MATCHING(.name = *phase, .key = "99")) >= ROUNDS);
    }
    json_decref(trace);
  }
}

TEST(every_file_is_whole_as_soon_as_the_profilers_stop) {
  char own_file[64];
  snprintf(own_file, sizeof own_file, "rank%d_worker.json", rank());
  OK(MXKVStoreSetServerProfilerCommand(store(), 0, "filename:server.json,profile_all:True"));
  OK(MXKVStoreSetServerProfilerCommand(store(), 1, "1"));
  OK(MXSetProfilerConfig(2, TEXTS("filename", "profile_all"), TEXTS(own_file, "True")));
  OK(MXSetProfilerState(1));

  NDArrayHandle ones = zeros(F32, LIST(SIDE, SIDE)), weights = zeros(F32, LIST(SIDE, SIDE));
  float *one = data_of(ones), *weight = data_of(weights);
  for (int i = 0; i < SIDE * SIDE; i++) one[i] = 1;
  OK(MXKVStoreInitEx(store(), 1, TEXTS("99"), &ones));
  OK(KVScopeSetOptimizer(store(), "sgd", 1, TEXTS("learning_rate"), TEXTS("0.25")));
  for (int round = 0; round < ROUNDS; round++) {
    OK(MXKVStorePushEx(store(), 1, TEXTS("99"), &ones, 0));
    OK(MXKVStorePullEx(store(), 1, TEXTS("99"), &weights, 0));
  }

  OK(MXKVStoreSetServerProfilerCommand(store(), 1, "0"));
  OK(MXSetProfilerState(0));
  if (rank() == 0) check_traces();

  OK(MXNDArrayWaitToRead(weights));
  for (int i = 0; i < SIDE * SIDE; i++) EQUAL(weight[i], 1 - ROUNDS * 0.25 * 2);
}
