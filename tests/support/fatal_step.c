/* Preloaded, it kills the worker of rank 1 in place of its step number FATAL_STEP of some tables. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>

int KVScopeStepTables(void *store, uint32_t num, const char *const *names) {
  static int steps;
  if (atoi(getenv("DMLC_WORKER_ID")) == 1 && ++steps == atoi(getenv("FATAL_STEP"))) {
    raise(SIGKILL);
  }
  __typeof__(&KVScopeStepTables) step = dlsym(RTLD_NEXT, "KVScopeStepTables");
  return step(store, num, names);
}
