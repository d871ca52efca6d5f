/* Profiles the workers and the servers, and times the trainer's own work. */
#ifndef DIGITS_PROFILING_H
#define DIGITS_PROFILING_H

#include <kvscope/c_api.h>

#include "options.h"

/* Starts the profilers that the options ask for. */
void start_profiling(const Options *options, KVStoreHandle store, int rank);

/* When this returns, the files are complete. */
void stop_profiling(const Options *options, KVStoreHandle store, int rank);

/* A span for work that is no part of a step. */
ProfileHandle begin_span(const char *name);
void end_span(ProfileHandle span);

#endif
