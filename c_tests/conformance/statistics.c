/* Counters have exact figures. Of a span, only the count and the layout can be compared. */
#include <ctype.h>

#include "conformance.h"
#include "trace.h"

static void show_table(const char *text) {
  for (size_t length; *text; text += length + (text[length] == '\n')) {
    length = strcspn(text, "\n");
    /* A span's times are blanked up to their decimal points, which shows the columns. */
    size_t exact = strncmp(text, "span", 4) == 0 ? 41 : length;
    for (size_t i = 0; i < length; i++) putchar(i >= exact && isdigit(text[i]) ? ' ' : text[i]);
    puts("|");
  }
}

static void show_json(json_t *object, int depth, bool is_span) {
  const char *name;
  json_t *value;
  json_object_foreach(object, name, value) {
    printf("%*s%s", 2 * depth, "", name);
    if (json_is_string(value)) printf(" = %s", json_string_value(value));
    if (json_is_number(value) && (!is_span || strcmp(name, "Count") == 0)) printf(" = %g", json_number_value(value));
    putchar('\n');
    show_json(value, depth + 1, strncmp(name, "span", 4) == 0);
  }
}

static void record(void) {
  ProfileHandle domains[3], spans[3], counters[3];
  OK(MXProfileCreateDomain("counted", &domains[0]));
  OK(MXProfileCreateDomain("framed", &domains[1]));
  OK(MXProfileCreateDomain("tasked", &domains[2]));
  OK(MXProfileCreateFrame(domains[1], "span of a frame", &spans[0]));
  OK(MXProfileCreateTask(domains[2], "span of a task", &spans[1]));
  OK(MXProfileCreateEvent("span of an event", &spans[2]));
  for (int i = 0; i < 7; i++) {
    OK(MXProfileDurationStart(spans[i % 3]));
    OK(MXProfileDurationStop(spans[i % 3]));
  }
  const int levels[3][5] = {{20000, 9500}, {1000, 2000, 14000, 3000}, {10000, 16000, 12250}};
  for (int i = 0; i < 3; i++) {
    OK(MXProfileCreateCounter(domains[0], TEXTS("x", "y", "z")[i], &counters[i]));
    for (const int *level = levels[i]; *level; level++) OK(MXProfileSetCounter(counters[i], (uint64_t)*level));
    OK(MXProfileAdjustCounter(counters[i], -250));
  }
  OK(MXSetProfilerState(0));
}

static void show_both_forms(int sort_by, int ascending) {
  const char *text;
  printf("sorted by %d, ascending %d\n", sort_by, ascending);
  OK(MXAggregateProfileStatsPrintEx(&text, 0, 0, sort_by, ascending));
  show_table(text);
  OK(MXAggregateProfileStatsPrintEx(&text, 0, 1, sort_by, ascending));
  json_t *json = parsed(text);
  show_json(json, 0, false);
  json_decref(json);
}

static void start(const char *profile_memory) {
  OK(MXSetProfilerConfig(5, TEXTS("filename", "aggregate_stats", "profile_api", "profile_memory", "continuous_dump"),
                         TEXTS("conformance.json", "True", "0", profile_memory, "FALSE")));
  OK(MXSetProfilerState(1));
}

/* MXNet counts only what is allocated while it profiles, so no array may exist before this. */
static void show_memory(void) {
  start("true");
  zeros(F32, LIST(1000));
  zeros(F64, LIST(2000));
  OK(MXSetProfilerState(0));
  show_both_forms(0, 0);
}

void show_statistics(void) {
  const char *text;
  SHOW_STATUS(MXSetProfilerConfig(1, TEXTS("colour"), TEXTS("red")));
  SHOW_STATUS(MXSetProfilerConfig(1, TEXTS("profile_all"), TEXTS("yes")));
  start("false");
  record();
  for (int order = 0; order < 10; order++) show_both_forms(order / 2, order % 2);
  for (int i = 0; i < 2; i++) {
    OK(MXAggregateProfileStatsPrint(&text, 1));
    show_table(text);
  }
  show_memory();
}
