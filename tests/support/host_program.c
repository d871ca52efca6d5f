/* A C program that leaves every signal at its default. It does what each argument says, in order.
 * It uses only MXNet's API, so it links with either library. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <kvscope/c_api.h>

static void report(const char *what, int status) {
  printf("%s: %s\n", what, status == 0 ? "ok" : MXGetLastError());
}

static int use_an_array(void) {
  NDArrayHandle array;
  float values[1000] = {0};
  return MXNDArrayCreateEx((uint32_t[]){1000}, 1, 1, 0, 0, 0, &array) ||
         MXNDArraySyncCopyFromCPU(array, values, 1000) || MXNDArrayFree(array) || MXNDArrayWaitAll();
}

static int record_spans(int count) {
  ProfileHandle span;
  int failed = MXProfileCreateEvent("span", &span);
  while (count-- > 0 && !failed) failed = MXProfileDurationStart(span) || MXProfileDurationStop(span);
  return failed || MXProfileDestroyHandle(span);
}

static void record_last_spans(void) { report("at exit", record_spans(3)); }

/* Rank 1 leaves without a word, so the others write their flight recorders. */
static int lose_a_worker(void) {
  KVStoreHandle store;
  int rank;
  if (MXKVStoreCreate("dist_sync", &store) || MXKVStoreGetRank(store, &rank) || MXKVStoreBarrier(store)) return -1;
  if (rank == 1) _exit(EXIT_SUCCESS);
  return MXKVStoreBarrier(store);
}

static void show_signal(const char *name, int signal) {
  struct sigaction action;
  sigset_t blocked, pending;
  sigaction(signal, NULL, &action);
  sigprocmask(SIG_BLOCK, NULL, &blocked);
  sigpending(&pending);
  printf("%s: %s%s%s\n", name, action.sa_handler == SIG_DFL ? "default" : "changed",
         sigismember(&blocked, signal) ? ", blocked" : "", sigismember(&pending, signal) ? ", pending" : "");
}

static void leave_sigpipe_pending(void) {
  sigset_t set;
  sigemptyset(&set);
  sigaddset(&set, SIGPIPE);
  sigprocmask(SIG_BLOCK, &set, NULL);
  raise(SIGPIPE);
}

int main(int argc, char **argv) {
  for (int i = 1; i < argc; i++) {
    const char *step = argv[i];
    if (strcmp(step, "array") == 0) {
      report(step, use_an_array());
    } else if (strcmp(step, "start") == 0) {
      report(step, MXSetProfilerState(1));
    } else if (strcmp(step, "dump") == 0) {
      report(step, MXDumpProfile(0));
    } else if (strncmp(step, "spans=", 6) == 0) {
      report("spans", record_spans(atoi(step + 6)));
    } else if (strcmp(step, "spans-at-exit") == 0) {
      atexit(record_last_spans);
    } else if (strcmp(step, "mistake") == 0) {
      report(step, MXSetProfilerState(7));
    } else if (strcmp(step, "job") == 0) {
      report(step, lose_a_worker());
    } else if (strcmp(step, "pending") == 0) {
      leave_sigpipe_pending();
    } else if (strcmp(step, "signals") == 0) {
      show_signal("SIGPIPE", SIGPIPE);
      show_signal("SIGXFSZ", SIGXFSZ);
    } else {
      return EXIT_FAILURE;
    }
  }
  return EXIT_SUCCESS;
}
