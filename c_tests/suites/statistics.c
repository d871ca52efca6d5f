/* Aggregate statistics. Counters make the figures exact. */
#include "trace.h"

enum { TABLE, JSON };
enum { BY_TOTAL, BY_AVERAGE, BY_MIN, BY_MAX, BY_COUNT };

static const char *printed(int reset, int format, int sort_by, int ascending) {
  const char *text;
  OK(MXAggregateProfileStatsPrintEx(&text, reset, format, sort_by, ascending));
  return text;
}

static void count(ProfileHandle domain, const char *name, const int *values) {
  ProfileHandle counter;
  OK(MXProfileCreateCounter(domain, name, &counter));
  for (; *values; values++) OK(MXProfileSetCounter(counter, (uint64_t)*values * 1000));
  OK(MXProfileDestroyHandle(counter));
}

/* Each way to sort puts the three counters in another order. */
static void record(const char *aggregate) {
  ProfileHandle domain;
  OK(MXSetProfilerConfig(2, TEXTS("filename", "aggregate_stats"), TEXTS("stats.json", aggregate)));
  printed(1, TABLE, BY_TOTAL, 0);
  OK(MXSetProfilerState(1));
  OK(MXProfileCreateDomain("levels", &domain));
  count(domain, "x", (int[]){20, 9, 0});
  count(domain, "y", (int[]){1, 2, 14, 3, 0});
  count(domain, "z", (int[]){10, 16, 12, 0});
  OK(MXProfileDestroyHandle(domain));
  OK(MXSetProfilerState(0));
}

static json_t *levels(const json_t *stats) { return json_object_get(json_object_get(stats, "Time"), "levels"); }

TEST(there_are_none_unless_asked_for) {
  record("0");
  CHECK(strcmp(printed(0, TABLE, BY_TOTAL, 0), "") == 0);
}

TEST(a_row_has_the_count_the_last_value_and_the_extremes) {
  record("1");
  json_t *stats = parsed(printed(0, JSON, BY_TOTAL, 0));
  const json_t *y = json_object_get(levels(stats), "y");
  EQUAL(number_in(y, "Count"), 4);
  EQUAL(number_in(y, "Total"), 3);
  EQUAL(number_in(y, "Min"), 1);
  EQUAL(number_in(y, "Max"), 14);
  json_decref(stats);
}

TEST(the_table_and_the_json_sort_alike) {
  const char *ascending[] = {[BY_TOTAL] = "yxz", [BY_AVERAGE] = "zxy", [BY_MIN] = "yxz", [BY_MAX] = "yzx",
                             [BY_COUNT] = "xzy"};
  record("1");
  for (int sort_by = BY_TOTAL; sort_by <= BY_COUNT; sort_by++) {
    for (int up = 0; up <= 1; up++) {
      json_t *stats = parsed(printed(0, JSON, sort_by, up));
      void *row = json_object_iter(levels(stats));
      const char *line = printed(0, TABLE, sort_by, up);
      for (int i = 0; i < 3; i++, row = json_object_iter_next(levels(stats), row)) {
        char name = ascending[sort_by][up ? i : 2 - i];
        CHECK(row && json_object_iter_key(row)[0] == name);
        CHECK(line = strstr(line, (char[]){'\n', name, ' ', '\0'}));
      }
      json_decref(stats);
    }
  }
}

TEST(a_reset_comes_after_the_printing) {
  const char *text;
  record("1");
  FAILS(MXAggregateProfileStatsPrintEx(&text, 1, 2, BY_TOTAL, 0), "format is 2");
  FAILS(MXAggregateProfileStatsPrintEx(&text, 1, TABLE, 5, 0), "sort_by is 5");
  OK(MXAggregateProfileStatsPrint(&text, 1));
  CHECK(strstr(text, "levels"));
  OK(MXAggregateProfileStatsPrint(&text, 0));
  CHECK(!strstr(text, "levels"));
}
