/* The parts of kvbench. Each workload dies on a wrong value. */
#ifndef KVSCOPE_BENCH_KVBENCH_H
#define KVSCOPE_BENCH_KVBENCH_H

#include "library.h"

enum { CPU = 1, FLOAT32 = 0, INT64 = 6 };

typedef struct {
  KVStoreHandle store;
  int rank, workers;
} Job;

/* Initialises the keys of a workload of tensors.h. `adam` expects Adam with its default settings. */
void begin_dense(Job job, const char *workload);
/* Times steps into `ms`, after an untimed one. Returns the watched CPU time of the timed ones. */
double time_dense(Job job, int steps, double *ms);
void end_dense(Job job);

/* Pushes and pulls 4096 rows of a 1,000,000 x 64 table, under SGD with a rate of 1. */
void run_sparse(Job job, int steps, double *ms);

/* Between begin_dense and end_dense: captures `steps` steps on every node, `captures` times, with
 * unprofiled steps around each. Unless `continuous`, nothing asks for a flush before the stop. */
void compare_profiling(Job job, int steps, int captures, int continuous);

/* The CPU time so far of the processes named with -w, in milliseconds. Only rank 0 counts it. */
double watched_cpu_ms(Job job);

/* Once an interface is named, every worker brackets its timed steps, and rank 0 reports MB per step. */
void watch_interface(const char *name);
void begin_traffic(Job job);
void end_traffic(Job job);
void report_traffic(Job job, int steps);

#endif
