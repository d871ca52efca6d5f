/* Counts the bytes that cross rank 0's network interface, as the kernel does. */
#include <string.h>

#include "kvbench.h"

static const char *interface;
static double sent, received;

void watch_interface(const char *name) { interface = name; }

/* Unlike /sys/class/net, this file follows the process's network namespace. */
static void add_counters(int sign) {
  FILE *file = fopen("/proc/self/net/dev", "r");
  if (!file) DIE("cannot read the interfaces' counters");
  char line[512], name[32];
  double in, out;
  while (fgets(line, sizeof line, file)) {
    if (sscanf(line, " %31[^:]: %lf %*s %*s %*s %*s %*s %*s %*s %lf", name, &in, &out) != 3 || strcmp(name, interface)) continue;
    received += sign * in;
    sent += sign * out;
    fclose(file);
    return;
  }
  DIE("there is no interface %s", interface);
}

/* The barriers keep every worker's untimed traffic out of the count. */
static void read_between_barriers(Job job, int sign) {
  if (!interface) return;
  MX(MXKVStoreBarrier(job.store));
  if (job.rank == 0) add_counters(sign);
  MX(MXKVStoreBarrier(job.store));
}

void begin_traffic(Job job) { read_between_barriers(job, -1); }

void end_traffic(Job job) { read_between_barriers(job, 1); }

void report_traffic(Job job, int steps) {
  if (!interface || job.rank != 0) return;
  report("sent_mb", sent / steps / 1e6);
  report("received_mb", received / steps / 1e6);
  report("crossed_mb", (sent + received) / steps / 1e6);
}
