/* Reads the profiler's output with jansson. Whatever is not valid JSON fails the test. */
#ifndef TESTS_TRACE_H
#define TESTS_TRACE_H

#include <jansson.h>
#include <stdbool.h>

#include "check.h"

/* Free the results with json_decref. */
json_t *parsed(const char *text);
json_t *load_trace(const char *path);

/* As json_object_get does, these take null for an absent object, so that lookups can be chained. */
bool has_text(const json_t *object, const char *name, const char *text);
/* NaN if there is no such number. */
double number_in(const json_t *object, const char *name);

/* Each field that is not null must match. The last three are looked for in an event's "args". */
typedef struct {
  const char *ph, *cat, *name, *op, *key, *peer;
} Filter;

/* The matching event with this number, counted from 0, or null. */
json_t *nth_event(const json_t *trace, int number, Filter filter);
int count_events(const json_t *trace, Filter filter);
int count_events_in(const char *path, Filter filter);

#define MATCHING(...) ((Filter){__VA_ARGS__})

#endif
