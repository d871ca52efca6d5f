/* What the benchmark programs share: failing, forking, timing and reporting. */
#ifndef KVSCOPE_BENCH_COMMON_H
#define KVSCOPE_BENCH_COMMON_H

#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define DIE(...) (fprintf(stderr, __VA_ARGS__), fputc('\n', stderr), _Exit(1))

static inline double clock_ms(clockid_t clock) {
  struct timespec t;
  if (clock_gettime(clock, &t)) DIE("cannot read a clock");
  return t.tv_sec * 1e3 + t.tv_nsec / 1e6;
}

static inline double now_ms(void) { return clock_ms(CLOCK_MONOTONIC); }

static inline void *allocate(size_t count, size_t size) {
  void *memory = calloc(count, size);
  if (!memory) DIE("out of memory");
  return memory;
}

/* Returns 0 to count - 1 in that many children, which get a minute. The parent exits when they have. */
static inline int fork_processes(int count) {
  for (int child = 0; child < count; child++) {
    pid_t pid = fork();
    if (pid < 0) DIE("fork failed");
    if (pid > 0) continue;
    alarm(60);
    return child;
  }
  int status, failed = 0;
  while (wait(&status) > 0) failed |= status != 0;
  exit(failed);
}

static inline int ascending(const void *a, const void *b) {
  double x = *(const double *)a, y = *(const double *)b;
  return (x > y) - (x < y);
}

/* Sorts the samples. */
static inline double median(double *samples, int count) {
  qsort(samples, (size_t)count, sizeof *samples, ascending);
  return samples[count / 2];
}

static inline double mean(const double *samples, int count) {
  double sum = 0;
  for (int i = 0; i < count; i++) sum += samples[i];
  return sum / count;
}

/* A program's result is its lines of this form. */
static inline void report(const char *figure, double value) {
  printf("figure %s %.6g\n", figure, value);
  fflush(stdout);
}

static inline void report_steps(double *ms, int steps) {
  report("median_ms", median(ms, steps));
  report("mean_ms", mean(ms, steps));
  report("longest_ms", ms[steps - 1]); /* median() has sorted them */
}

#endif
