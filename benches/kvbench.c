/* A benchmark worker. The job comes from the DMLC_* variables, and rank 0 reports. */
#include "kvbench.h"

#include <string.h>
#include <unistd.h>

static const char USAGE[] =
    "usage: kvbench [OPTION]... LIBRARY WORKLOAD STEPS\n"
    "  -o PICKLE    send this optimizer to the servers\n"
    "  -w PID       count this process's CPU time; may be repeated\n"
    "  -l NAME      count the bytes that cross this interface in a dense workload's timed steps\n"
    "  -i MS        after the steps, count the CPU time of doing nothing for this long\n"
    "  -p CAPTURES  profile every node this many times, for STEPS steps each\n"
    "  -c           with -p, write the traces during the capture";

enum { SET_OPTIMIZER = 0, SYNCHRONOUS = 3, MAX_WATCHED = 256 };

Library mx;

static clockid_t watched[MAX_WATCHED];
static int num_watched;

static void watch(pid_t pid) {
  if (num_watched == MAX_WATCHED || clock_getcpuclockid(pid, &watched[num_watched++])) DIE("cannot watch process %d", pid);
}

double watched_cpu_ms(Job job) {
  double ms = 0;
  for (int i = 0; job.rank == 0 && i < num_watched; i++) ms += clock_ms(watched[i]);
  return ms;
}

/* Rank 0 sleeps, and the others wait for it at a barrier. */
static void stay_idle(Job job, int ms) {
  if (job.rank == 0) {
    double start = now_ms(), cpu = watched_cpu_ms(job);
    usleep(1000u * (unsigned)ms);
    report("idle_cores", (watched_cpu_ms(job) - cpu) / (now_ms() - start));
  }
  MX(MXKVStoreBarrier(job.store));
}

static Job join(const char *optimizer) {
  Job job;
  MX(MXKVStoreCreate("dist_sync", &job.store));
  MX(MXKVStoreGetRank(job.store, &job.rank));
  MX(MXKVStoreGetGroupSize(job.store, &job.workers));
  if (job.rank == 0) {
    MX(MXKVStoreSendCommmandToServers(job.store, SYNCHRONOUS, ""));
    if (optimizer) MX(MXKVStoreSendCommmandToServers(job.store, SET_OPTIMIZER, optimizer));
  }
  return job;
}

static void time_steps(Job job, const char *workload, int steps) {
  double *ms = allocate((size_t)steps, sizeof *ms);
  if (!strcmp(workload, "sparse")) {
    run_sparse(job, steps, ms);
  } else {
    begin_dense(job, workload);
    double cpu_ms = time_dense(job, steps, ms);
    end_dense(job);
    if (job.rank == 0 && num_watched) report("cpu_ms", cpu_ms / steps);
    report_traffic(job, steps);
  }
  if (job.rank == 0) report_steps(ms, steps);
  free(ms);
}

int main(int argc, char **argv) {
  const char *optimizer = NULL;
  int idle_ms = 0, captures = 0, continuous = 0;
  for (int option; (option = getopt(argc, argv, "o:w:l:i:p:c")) != -1;) {
    if (option == 'o') optimizer = optarg;
    else if (option == 'w') watch(atoi(optarg));
    else if (option == 'l') watch_interface(optarg);
    else if (option == 'i') idle_ms = atoi(optarg);
    else if (option == 'p') captures = atoi(optarg);
    else if (option == 'c') continuous = 1;
    else DIE("%s", USAGE);
  }
  int steps = argc - optind == 3 ? atoi(argv[optind + 2]) : 0;
  if (steps < 1) DIE("%s", USAGE);
  const char *workload = argv[optind + 1];
  load_library(argv[optind]);

  Job job = join(optimizer);
  if (captures > 0) {
    begin_dense(job, workload);
    compare_profiling(job, steps, captures, continuous);
    end_dense(job);
  } else {
    time_steps(job, workload, steps);
  }
  if (idle_ms > 0) stay_idle(job, idle_ms);
  MX(MXKVStoreFree(job.store));
  MX(MXNotifyShutdown());
  return 0;
}
