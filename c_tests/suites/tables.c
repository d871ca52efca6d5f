/* Growing tables as a C program uses them. bad_handles.c has their functions' handles. */
#include <math.h>
#include <unistd.h>

#include "store.h"

#define FLOATS(...) ((float[]){__VA_ARGS__})
#define ID_LIST(...) ((uint64_t[]){__VA_ARGS__})
#define MATRIX(data, rows, width) ((KVScopeMatrix){sizeof(KVScopeMatrix), data, rows, width, 0})
/* A bag for each id. */
#define BAGS(name, ...) \
  ((KVScopeBags){sizeof(KVScopeBags), name, ID_LIST(__VA_ARGS__), .num_ids = COUNT(ID_LIST(__VA_ARGS__))})
#define ARE(floats, ...) check_floats(HERE, #floats, floats, LIST(__VA_ARGS__))
#define MISALIGNED(pointer) ((void *)((char *)(pointer) + 1))

enum { MAX_FLOATS = 16 };

static void check_floats(const char *file, int line, const char *what, const float *floats, List expected) {
  double actual[MAX_FLOATS];
  CHECK(expected.count <= MAX_FLOATS);
  for (size_t i = 0; i < expected.count; i++) actual[i] = floats[i];
  check_same(file, line, what, (List){expected.count, actual}, expected);
}

/* Its rows start at `first`, and a step subtracts their gradients. */
static const char *create(KVStoreHandle in, const char *name, uint32_t width, const char *first) {
  OK(KVScopeCreateTable(in, name, width, 2, TEXTS("init", "init.value"), TEXTS("constant", first)));
  OK(KVScopeSetKeyOptimizer(in, 1, &name, "sgd", 1, TEXTS("learning_rate"), TEXTS("1")));
  return name;
}

static KVScopeLookupHandle start(KVScopeBags bags) {
  KVScopeLookupHandle lookup;
  OK(KVScopeStartLookup(store(), 1, &bags, 0, &lookup));
  return lookup;
}

/* The result lasts until the next call. */
static const float *read_rows(KVScopeBags bags, size_t width) {
  static float rows[MAX_FLOATS];
  KVScopeLookupHandle lookup;
  OK(KVScopeStartLookup(store(), 1, &bags, KVSCOPE_LOOKUP_EVALUATE, &lookup));
  OK(KVScopeFinishLookup(lookup, 0, 1, &MATRIX(rows, bags.num_ids, width)));
  OK(KVScopeFreeLookup(lookup));
  return rows;
}

/* A step of a table of width 1, with the same gradient from every worker. */
static void train(const char *table, uint64_t id, float gradient) {
  KVScopeLookupHandle lookup = start(BAGS(table, id));
  OK(KVScopeFinishLookup(lookup, 0, 1, &MATRIX(FLOATS(0), 1, 1)));
  OK(KVScopeLookupBackward(lookup, 1, &MATRIX(&gradient, 1, 1)));
  OK(KVScopeFreeLookup(lookup));
  OK(KVScopeStepTables(store(), 1, &table));
}

static KVScopeTableStats stats_of(const char *table) {
  KVScopeTableStats stats = {.struct_size = sizeof stats};
  OK(KVScopeGetTableStats(store(), table, &stats));
  return stats;
}

TEST(a_step_applies_the_mean_of_the_workers_gradients) {
  const char *table = create(store(), "mean", 2, "10");
  KVScopeBags bags = BAGS(table, 7, UINT64_MAX, 7);
  bags.offsets = (int64_t[]){0, 2, 2};
  bags.num_bags = 3;
  KVScopeLookupHandle lookup = start(bags);
  float pooled[6], own = (float)share();
  OK(KVScopeFinishLookup(lookup, 0, 1, &MATRIX(pooled, 3, 2)));
  ARE(pooled, 20, 20, 0, 0, 10, 10);
  OK(KVScopeLookupBackward(lookup, 1, &MATRIX(FLOATS(own, 1, 99, 99, 0, 2), 3, 2)));
  OK(KVScopeFreeLookup(lookup));
  OK(KVScopeStepTables(store(), 1, &table));

  double mean = all_shares() / workers();
  ARE(read_rows(BAGS(table, 7, UINT64_MAX, 8), 2), 10 - mean, 7, 10 - mean, 9, 10, 10);
  KVScopeTableStats stats = stats_of(table);
  CHECK(stats.rows == 2 && stats.created == 2 && stats.steps == 1 && stats.bytes > 0);

  uint64_t ids[] = {77, 77};
  size_t count;
  OK(KVScopeGetTableIds(store(), table, NULL, 0, &count));
  EQUAL(count, 2);
  OK(KVScopeGetTableIds(store(), table, ids, 1, &count));
  CHECK(count == 2 && ids[0] == UINT64_MAX && ids[1] == 77);
}

TEST(outputs_and_gradients_may_interleave) {
  const char *tables[] = {create(store(), "wide", 2, "1"), create(store(), "narrow", 1, "5")};
  KVScopeLookupHandle lookup;
  OK(KVScopeStartLookup(store(), 2, (KVScopeBags[]){BAGS(tables[0], 1, 2), BAGS(tables[1], 1, 2)}, 0, &lookup));
  /* The block ends with the last row, short of a whole stride, so Valgrind sees any access beyond. */
  float *block = calloc(7, sizeof(float));
  block[2] = -77;
  KVScopeMatrix columns[] = {MATRIX(block, 2, 2), MATRIX(block + 3, 2, 1)};
  columns[0].stride = 4;
  columns[1].stride = 3;
  OK(KVScopeFinishLookup(lookup, 0, 2, columns));
  ARE(block, 1, 1, -77, 5, 1, 1, 5);

  memcpy(block, FLOATS(1, 2, NAN, 3, 4, 5, 6), 7 * sizeof(float));
  OK(KVScopeLookupBackward(lookup, 2, columns));
  free(block);
  OK(KVScopeFreeLookup(lookup));
  OK(KVScopeStepTables(store(), 2, tables));
  ARE(read_rows(BAGS(tables[0], 1, 2), 2), 0, -1, -3, -4);
  ARE(read_rows(BAGS(tables[1], 1, 2), 1), 2, -1);
}

TEST(weights_padding_and_scaled_gradients) {
  const char *table = create(store(), "weighted", 1, "2");
  KVScopeBags bags = BAGS(table, 1, 0, 2);
  bags.offsets = (int64_t[]){0};
  bags.num_bags = 1;
  bags.weights = FLOATS(3, 100, 4);
  bags.padding_id = ID_LIST(0);
  KVScopeLookupHandle lookup = start(bags);
  float pooled, of_weights[3];
  OK(KVScopeFinishLookup(lookup, 0, 1, &MATRIX(&pooled, 1, 1)));
  EQUAL(pooled, 14);
  KVScopeMatrix gradient = MATRIX(FLOATS(2), 1, 1);
  OK(KVScopeGetLookupWeightGradients(lookup, 1, &gradient, (float *[]){of_weights}));
  ARE(of_weights, 4, 0, 4);
  OK(KVScopeLookupBackward(lookup, 1, &gradient));
  OK(KVScopeFreeLookup(lookup));

  double norm;
  OK(KVScopeGetTableGradientNorms(store(), 1, &table, &norm));
  EQUAL(norm, 10);
  OK(KVScopeScaleTableGradients(store(), 1, &table, 0.5f));
  OK(KVScopeStepTables(store(), 1, &table));
  ARE(read_rows(BAGS(table, 1, 2), 1), -1, -2);
  EQUAL(stats_of(table).rows, 2);
}

TEST(a_lookup_copies_its_bags_and_need_not_be_finished) {
  const char *table = create(store(), "copied", 1, "0");
  train(table, 1, -3);
  KVScopeBags bags = BAGS(table, 1);
  uint64_t *id = malloc(sizeof *id);
  *id = 1;
  bags.ids = id;
  OK(KVScopeFreeLookup(start(bags)));
  KVScopeLookupHandle lookup = start(bags);
  *id = 2;
  free(id);
  float row;
  OK(KVScopeFinishLookup(lookup, 0, 1, &MATRIX(&row, 1, 1)));
  EQUAL(row, 3);
  OK(KVScopeFreeLookup(lookup));
}

TEST(the_others_step_without_a_worker_that_has_joined) {
  const char *table = create(store(), "joined", 1, "0");
  if (rank() == 0) train(table, 1, (float)workers());
  OK(KVScopeJoinTables(store(), 1, &table));
  ARE(read_rows(BAGS(table, 1), 1), -1);
}

TEST(rows_are_set_removed_saved_loaded_and_exported) {
  const char *table = create(store(), "saved", 1, "0"), *differences;
  /* This waits until every worker has the table. */
  train(table, 1, -1);
  if (rank() == 0) {
    OK(KVScopeSetTableRows(store(), table, ID_LIST(2, 3), &MATRIX(FLOATS(2, 3), 2, 1)));
    OK(KVScopeSaveCheckpointEx(store(), "rows", 1, &table, 0));
    OK(KVScopeRemoveTableRows(store(), table, ID_LIST(2, 9), 2));
    OK(KVScopeSaveCheckpointEx(store(), "rows", 1, &table, KVSCOPE_SAVE_DELTA));
    OK(KVScopeSetTableRows(store(), table, ID_LIST(3, 4), &MATRIX(FLOATS(77, 77), 2, 1)));
    OK(KVScopeLoadCheckpointEx(store(), "rows", 1, &table, KVSCOPE_LOAD_PARTIAL, &differences));
    CHECK(strstr(differences, "\"missing\":[]"));
    OK(KVScopeLoadCheckpointEx(store(), "rows", 1, &table, 0, NULL));
    OK(KVScopeExportTables(store(), "exported", 1, &table));
    CHECK(access("exported", R_OK) == 0);
  }
  OK(MXKVStoreBarrier(store()));
  ARE(read_rows(BAGS(table, 1, 2, 3, 4), 1), 1, 0, 3, 0);
}

TEST(a_lookup_may_outlive_its_store) {
  KVStoreHandle local;
  OK(MXKVStoreCreate("local", &local));
  KVScopeBags bags = BAGS(create(local, "outlived", 1, "0"), 1);
  bags.weights = FLOATS(1);
  KVScopeMatrix row = MATRIX(FLOATS(0), 1, 1);
  KVScopeLookupHandle started, finished;
  OK(KVScopeStartLookup(local, 1, &bags, 0, &started));
  OK(KVScopeStartLookup(local, 1, &bags, 0, &finished));
  OK(KVScopeFinishLookup(finished, 0, 1, &row));
  OK(MXKVStoreFree(local));
  FAILS(KVScopeFinishLookup(started, 0, 1, &row), "store has been freed");
  FAILS(KVScopeLookupBackward(finished, 1, &row), "store has been freed");
  OK(KVScopeFreeLookup(started));
  OK(KVScopeFreeLookup(finished));
}

/* Checks that starting a lookup of `bags` fails, once one field has been changed. */
#define BAD_BAGS(field, value, ...)                                              \
  do {                                                                           \
    KVScopeBags both[] = {bags, bags};                                           \
    both[1].field = value;                                                       \
    FAILS(KVScopeStartLookup(store(), 2, both, 0, &lookup), __VA_ARGS__);        \
  } while (0)

TEST(bad_bags_start_nothing) {
  KVScopeBags bags = BAGS(create(store(), "bad_bags", 1, "0"), 1, 2);
  bags.offsets = (int64_t[]){0, 1};
  bags.num_bags = 2;
  KVScopeLookupHandle lookup = NULL;
  FAILS(KVScopeStartLookup(store(), 1, NULL, 0, &lookup), "bags", "null");
  FAILS(KVScopeStartLookup(store(), 1, MISALIGNED(&bags), 0, &lookup), "bags", "misaligned");
  FAILS(KVScopeStartLookup(store(), 1, &bags, 0, NULL), "out", "null");
  FAILS(KVScopeStartLookup(store(), 1, &bags, 0, MISALIGNED(&lookup)), "out", "misaligned");
  FAILS(KVScopeStartLookup(store(), 1, &bags, 2, &lookup), "flags");
  BAD_BAGS(struct_size, 0, "struct_size");
  BAD_BAGS(table, NULL, "table", "null");
  BAD_BAGS(table, "unknown", "unknown", "not been created");
  BAD_BAGS(ids, NULL, "ids", "null");
  BAD_BAGS(ids, MISALIGNED(bags.ids), "ids", "misaligned");
  BAD_BAGS(num_ids, SIZE_MAX, "ids");
  BAD_BAGS(offsets, MISALIGNED(bags.offsets), "offsets", "misaligned");
  BAD_BAGS(offsets, ((int64_t[]){0, 3}), "offset is 3");
  BAD_BAGS(offsets, ((int64_t[]){0, -1}), "offset", "-1");
  BAD_BAGS(weights, MISALIGNED(FLOATS(1, 1, 1)), "weights", "misaligned");
  BAD_BAGS(padding_id, MISALIGNED(bags.ids), "padding_id", "misaligned");
  BAD_BAGS(pooling, 2, "pooling");
  CHECK(lookup == NULL);
  EQUAL(stats_of(bags.table).rows, 0);
}

/* The call fails for each way in which `matrix`, which it uses, can differ from a good one of 2 x 2. */
#define REFUSES_BAD_MATRICES(call, what)                               \
  do {                                                                 \
    KVScopeMatrix good = MATRIX(FLOATS(1, 1, 1, 1, 1), 2, 2), bad;     \
    const KVScopeMatrix *matrix = NULL;                                \
    FAILS(call, what, "null");                                         \
    matrix = MISALIGNED(&good);                                        \
    FAILS(call, what, "misaligned");                                   \
    matrix = &bad;                                                     \
    bad = good, bad.data = MISALIGNED(good.data);                      \
    FAILS(call, what, "misaligned");                                   \
    bad = good, bad.stride = 1;                                        \
    FAILS(call, what, "stride");                                       \
    bad = good, bad.stride = SIZE_MAX;                                 \
    FAILS(call, what);                                                 \
    bad = good, bad.width = 1;                                         \
    FAILS(call, "bad_matrices");                                       \
  } while (0)

TEST(bad_matrices_change_nothing) {
  const char *table = create(store(), "bad_matrices", 2, "3");
  KVScopeBags bags = BAGS(table, 1, 2);
  bags.weights = FLOATS(1, 1);
  KVScopeLookupHandle lookup = start(bags);
  float rows[4], *of_weights = FLOATS(0, 0, 0);
  KVScopeMatrix output = MATRIX(rows, 2, 2);

  REFUSES_BAD_MATRICES(KVScopeFinishLookup(lookup, 0, 1, matrix), "outputs");
  FAILS(KVScopeFinishLookup(lookup, 0, 1, &MATRIX(NULL, 2, 2)), "outputs", "null");
  FAILS(KVScopeFinishLookup(lookup, 0, 0, NULL), "1 tables, not 0");
  FAILS(KVScopeLookupBackward(lookup, 1, &output), "not been finished");
  OK(KVScopeFinishLookup(lookup, 0, 1, &output));
  FAILS(KVScopeFinishLookup(lookup, 0, 1, &output), "finished already");

  REFUSES_BAD_MATRICES(KVScopeLookupBackward(lookup, 1, matrix), "gradients");
  REFUSES_BAD_MATRICES(KVScopeGetLookupWeightGradients(lookup, 1, matrix, &of_weights), "gradients");
  FAILS(KVScopeGetLookupWeightGradients(lookup, 1, &output, NULL), "weight_gradients", "null");
  FAILS(KVScopeGetLookupWeightGradients(lookup, 1, &output, MISALIGNED(&of_weights)), "misaligned");
  FAILS(KVScopeGetLookupWeightGradients(lookup, 1, &output, (float *[]){MISALIGNED(of_weights)}), "misaligned");
  OK(KVScopeGetLookupWeightGradients(lookup, 1, &output, (float *[]){NULL}));
  OK(KVScopeLookupBackward(lookup, 1, &MATRIX(NULL, 0, 0)));
  OK(KVScopeFreeLookup(lookup));

  REFUSES_BAD_MATRICES(KVScopeSetTableRows(store(), table, bags.ids, matrix), "values");
  FAILS(KVScopeSetTableRows(store(), table, bags.ids, &MATRIX(NULL, 2, 2)), "values", "null");
  OK(KVScopeStepTables(store(), 1, &table));
  ARE(read_rows(BAGS(table, 1, 2), 2), 3, 3, 3, 3);
}

TEST(nothing_beyond_a_short_struct_is_touched) {
  const char *table = create(store(), "short", 1, "0");
  KVScopeLookupHandle lookup = start(BAGS(table, 1));
  /* Valgrind guards the end of this. */
  void *only_size = malloc(sizeof(size_t));
  *(size_t *)only_size = sizeof(size_t);
  FAILS(KVScopeStartLookup(store(), 2, only_size, 0, &lookup), "struct_size", "bags");
  FAILS(KVScopeFinishLookup(lookup, 0, 1, only_size), "struct_size", "outputs");
  OK(KVScopeFinishLookup(lookup, 0, 1, &MATRIX(FLOATS(0), 1, 1)));
  FAILS(KVScopeLookupBackward(lookup, 1, only_size), "struct_size", "gradients");
  FAILS(KVScopeGetLookupWeightGradients(lookup, 1, only_size, (float *[]){NULL}), "struct_size", "gradients");
  FAILS(KVScopeSetTableRows(store(), table, ID_LIST(1), only_size), "struct_size", "values");
  FAILS(KVScopeGetTableStats(store(), table, only_size), "struct_size", "out");
  free(only_size);
  OK(KVScopeFreeLookup(lookup));
}

/* Every function that takes a list of tables. */
static void check_bad_names(const char *const *names, const char *cause) {
  FAILS(KVScopeStepTables(store(), 1, names), cause);
  FAILS(KVScopeJoinTables(store(), 1, names), cause);
  FAILS(KVScopeGetTableGradientNorms(store(), 1, names, &(double){0}), cause);
  FAILS(KVScopeScaleTableGradients(store(), 1, names, 1), cause);
  if (!names) return; /* To the rest, that means all. */
  FAILS(KVScopeExportTables(store(), "unwritten", 1, names), cause);
  FAILS(KVScopeSaveCheckpointEx(store(), "unwritten", 1, names, 0), cause);
  CHECK(access("unwritten", F_OK) != 0);
}

/* Every function that takes one table. */
static void check_bad_name(const char *name, const char *cause) {
  FAILS(KVScopeGetTableStats(store(), name, &(KVScopeTableStats){.struct_size = sizeof(KVScopeTableStats)}), cause);
  FAILS(KVScopeGetTableIds(store(), name, NULL, 0, &(size_t){0}), cause);
  FAILS(KVScopeSetTableRows(store(), name, ID_LIST(1), &MATRIX(FLOATS(1), 1, 1)), cause);
  FAILS(KVScopeRemoveTableRows(store(), name, ID_LIST(1), 1), cause);
  check_bad_names(&name, cause);
}

TEST(bad_names) {
  check_bad_name(NULL, "null");
  check_bad_name("unknown", "\"unknown\"");
  check_bad_names(NULL, "null");
  check_bad_names(MISALIGNED(TEXTS("a", "b")), "misaligned");
  FAILS(KVScopeLoadCheckpointEx(store(), "unwritten", 1, TEXTS(NULL), 0, NULL), "names", "null");
  FAILS(KVScopeLoadCheckpointEx(store(), "unwritten", 1, MISALIGNED(TEXTS("a", "b")), 0, NULL), "misaligned");
}

TEST(other_bad_arguments) {
  const char *table = create(store(), "arguments", 1, "0"), **seed = TEXTS("seed", "1");
  FAILS(KVScopeCreateTable(store(), NULL, 1, 0, NULL, NULL), "name", "null");
  FAILS(KVScopeCreateTable(store(), table, 1, 0, NULL, NULL), "exists");
  FAILS(KVScopeCreateTable(store(), "new", 0, 0, NULL, NULL), "width");
  FAILS(KVScopeCreateTable(store(), "new", 1, -1, seed, seed + 1), "-1");
  FAILS(KVScopeCreateTable(store(), "new", 1, 1, NULL, seed + 1), "keys", "null");
  FAILS(KVScopeCreateTable(store(), "new", 1, 1, seed, TEXTS(NULL)), "vals[i]", "null");
  FAILS(KVScopeCreateTable(store(), "new", 1, 1, MISALIGNED(seed), seed + 1), "keys", "misaligned");

  uint64_t room[16] = {0};
  size_t count = 77;
  KVScopeMatrix row = MATRIX(FLOATS(1), 1, 1);
  FAILS(KVScopeGetTableGradientNorms(store(), 1, &table, NULL), "out", "null");
  FAILS(KVScopeGetTableGradientNorms(store(), 1, &table, MISALIGNED(room)), "out", "misaligned");
  FAILS(KVScopeScaleTableGradients(store(), 1, &table, NAN), "finite");
  FAILS(KVScopeGetTableStats(store(), table, NULL), "out", "null");
  FAILS(KVScopeGetTableStats(store(), table, MISALIGNED(room)), "out", "misaligned");
  FAILS(KVScopeGetTableIds(store(), table, NULL, 1, &count), "ids", "null");
  FAILS(KVScopeGetTableIds(store(), table, MISALIGNED(room), 1, &count), "ids", "misaligned");
  FAILS(KVScopeGetTableIds(store(), table, room, 1, NULL), "count", "null");
  FAILS(KVScopeGetTableIds(store(), table, room, 1, MISALIGNED(room)), "count", "misaligned");
  FAILS(KVScopeSetTableRows(store(), table, NULL, &row), "ids", "null");
  FAILS(KVScopeSetTableRows(store(), table, MISALIGNED(room), &row), "ids", "misaligned");
  FAILS(KVScopeRemoveTableRows(store(), table, NULL, 1), "ids", "null");
  FAILS(KVScopeRemoveTableRows(store(), table, MISALIGNED(room), 1), "ids", "misaligned");
  EQUAL(count, 77);

  FAILS(KVScopeExportTables(store(), NULL, 1, &table), "path", "null");
  FAILS(KVScopeSaveCheckpointEx(store(), NULL, 1, &table, 0), "path", "null");
  FAILS(KVScopeSaveCheckpointEx(store(), "unwritten", 1, &table, 2), "flags");
  FAILS(KVScopeLoadCheckpointEx(store(), NULL, 1, &table, 0, NULL), "path", "null");
  FAILS(KVScopeLoadCheckpointEx(store(), "unwritten", 1, &table, 2, NULL), "flags");
  FAILS(KVScopeLoadCheckpointEx(store(), "unwritten", 1, &table, 0, MISALIGNED(room)), "misaligned");
  EQUAL(stats_of(table).rows, 0);
}
