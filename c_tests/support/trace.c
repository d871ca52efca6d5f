#include "trace.h"

#include <math.h>

json_t *parsed(const char *text) {
  json_error_t error;
  json_t *json = json_loads(text, JSON_REJECT_DUPLICATES, &error);
  if (!json) fail_at(HERE, "this is not JSON (%s): %s", error.text, text);
  return json;
}

json_t *load_trace(const char *path) {
  json_error_t error;
  json_t *trace = json_load_file(path, JSON_REJECT_DUPLICATES, &error);
  if (!trace) fail_at(HERE, "%s, line %d: %s", path, error.line, error.text);
  if (!json_is_array(json_object_get(trace, "traceEvents"))) fail_at(HERE, "%s is not a trace", path);
  return trace;
}

bool has_text(const json_t *object, const char *name, const char *text) {
  const char *found = json_string_value(json_object_get(object, name));
  return found && strcmp(found, text) == 0;
}

double number_in(const json_t *object, const char *name) {
  const json_t *member = json_object_get(object, name);
  return json_is_number(member) ? json_number_value(member) : NAN;
}

static bool allows(const json_t *object, const char *name, const char *wanted) {
  return !wanted || has_text(object, name, wanted);
}

static bool matches(const json_t *event, Filter filter) {
  const json_t *args = json_object_get(event, "args");
  return allows(event, "ph", filter.ph) && allows(event, "cat", filter.cat) && allows(event, "name", filter.name) &&
         allows(args, "op", filter.op) && allows(args, "key", filter.key) && allows(args, "peer", filter.peer);
}

json_t *nth_event(const json_t *trace, int number, Filter filter) {
  size_t index;
  json_t *event;
  json_array_foreach(json_object_get(trace, "traceEvents"), index, event) {
    if (matches(event, filter) && number-- == 0) return event;
  }
  return NULL;
}

int count_events(const json_t *trace, Filter filter) {
  int count = 0;
  size_t index;
  json_t *event;
  json_array_foreach(json_object_get(trace, "traceEvents"), index, event) count += matches(event, filter);
  return count;
}

int count_events_in(const char *path, Filter filter) {
  json_t *trace = load_trace(path);
  int count = count_events(trace, filter);
  json_decref(trace);
  return count;
}
