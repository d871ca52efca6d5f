#include "profiling.h"

#include "../must.h"

void start_profiling(const Options *options, KVStoreHandle store, int rank) {
  const char *keys[] = {"filename"};
  /* One worker profiles all the servers. Each puts its own rank before the name. */
  if (*options->server_suffix && rank == 0) {
    MUST(MXKVStoreSetServerProfilerConfig(store, 1, keys, &options->server_suffix));
    MUST(MXKVStoreSetServerProfilerState(store, 1));
  }
  if (*options->worker_suffix) {
    const char *directory = getenv("KVSCOPE_PROFILE_DIR");
    char path[8192];
    snprintf(path, sizeof path, "%s/rank%d_%s", directory && *directory ? directory : ".", rank,
             options->worker_suffix);
    MUST(MXSetProfilerConfig(1, keys, (const char *[]){path}));
    MUST(MXSetProfilerState(1));
  }
}

void stop_profiling(const Options *options, KVStoreHandle store, int rank) {
  if (*options->worker_suffix) MUST(MXSetProfilerState(0));
  if (*options->server_suffix) {
    /* The servers' traces should hold every worker's last step. */
    MUST(MXKVStoreBarrier(store));
    if (rank == 0) MUST(MXKVStoreSetServerProfilerState(store, 0));
  }
}

ProfileHandle begin_span(const char *name) {
  ProfileHandle domain, span;
  MUST(MXProfileCreateDomain("trainer", &domain));
  MUST(MXProfileCreateTask(domain, name, &span));
  MUST(MXProfileDestroyHandle(domain));
  MUST(MXProfileDurationStart(span));
  return span;
}

void end_span(ProfileHandle span) {
  MUST(MXProfileDurationStop(span));
  MUST(MXProfileDestroyHandle(span));
}
