/* A recommender: matrix factorisation with biases, in tables that gain a row for each new user and item.
 * It saves as it goes. Run it again, on any number of workers and servers, and it resumes.
 *
 *     kvscope launch -n 2 -s 2 -- train_ratings ml-100k/u.data model
 *
 * Each line of the ratings begins with a user, an item and a rating. The settings suit MovieLens 100k, by
 * GroupLens Research (Harper and Konstan, "The MovieLens Datasets: History and Context", 2015).
 */
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../must.h"

/* The workers share a batch, so their number does not change the result. */
enum { FACTORS = 16, BATCH = 3000, STEPS_PER_SAVE = 20, DEFAULT_EPOCHS = 8 };
/* The weight in the loss of the factors' squares. */
static const float PENALTY = 0.1f;
static const char CHECKPOINT[] = "checkpoint", EXPORT[] = "tables.safetensors";

enum { USER, ITEM, USER_BIAS, ITEM_BIAS, TABLES };
static const char *const NAMES[TABLES] = {"user", "item", "user_bias", "item_bias"};

typedef struct {
  uint64_t user, item;
  float stars;
} Rating;

typedef struct {
  Rating *at;
  size_t count;
} Ratings;

/* One rating's row of each table, or their gradients. */
typedef struct {
  float user[FACTORS], item[FACTORS], user_bias, item_bias;
} Rows;

static _Noreturn void fail(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vfprintf(stderr, format, arguments);
  va_end(arguments);
  fputc('\n', stderr);
  exit(EXIT_FAILURE);
}

static void append(Ratings *ratings, Rating rating) {
  if (ratings->count % BATCH == 0) ratings->at = realloc(ratings->at, (ratings->count + BATCH) * sizeof rating);
  if (!ratings->at) fail("there is no memory for the ratings");
  ratings->at[ratings->count++] = rating;
}

/* Holds out every tenth rating. The first line may be a header. */
static void read_ratings(const char *path, Ratings *training, Ratings *held_out) {
  FILE *file = fopen(path, "r");
  if (!file) fail("cannot open %s: %s", path, strerror(errno));
  char line[256];
  for (size_t number = 1; fgets(line, sizeof line, file); number++) {
    Rating rating;
    if (sscanf(line, "%" SCNu64 " %" SCNu64 " %f", &rating.user, &rating.item, &rating.stars) == 3) {
      append((training->count + held_out->count) % 10 == 0 ? held_out : training, rating);
    } else if (number > 1) {
      fail("line %zu of %s is not a user, an item and a rating", number, path);
    }
  }
  fclose(file);
  if (training->count < BATCH) fail("%s has too few ratings for a batch of %d", path, BATCH);
}

static void create_tables(KVStoreHandle store) {
  /* In evaluation, a user or an item that training has not seen has no factors. */
  const char *factors[] = {"init.std", "absent"}, *factor_values[] = {"0.1", "zeros"};
  MUST(KVScopeCreateTable(store, NAMES[USER], FACTORS, 2, factors, factor_values));
  MUST(KVScopeCreateTable(store, NAMES[ITEM], FACTORS, 2, factors, factor_values));
  /* A user starts at a typical rating. */
  const char *bias[] = {"init", "init.value"};
  MUST(KVScopeCreateTable(store, NAMES[USER_BIAS], 1, 2, bias, (const char *[]){"constant", "3.5"}));
  MUST(KVScopeCreateTable(store, NAMES[ITEM_BIAS], 1, 2, bias, (const char *[]){"constant", "0"}));

  const char *setting = "learning_rate", *value = "0.1";
  MUST(KVScopeSetKeyOptimizer(store, TABLES, NAMES, "adagrad", 1, &setting, &value));
}

/* Describes an array of Rows as a matrix for each table. */
static void describe(Rows *rows, size_t count, KVScopeMatrix matrices[TABLES]) {
  size_t size = sizeof(KVScopeMatrix), stride = sizeof(Rows) / sizeof(float);
  matrices[USER] = (KVScopeMatrix){size, rows->user, count, FACTORS, stride};
  matrices[ITEM] = (KVScopeMatrix){size, rows->item, count, FACTORS, stride};
  matrices[USER_BIAS] = (KVScopeMatrix){size, &rows->user_bias, count, 1, stride};
  matrices[ITEM_BIAS] = (KVScopeMatrix){size, &rows->item_bias, count, 1, stride};
}

/* Fetches the rows of up to BATCH ratings, in one request to each server. */
static KVScopeLookupHandle look_up(KVStoreHandle store, Ratings batch, int flags, Rows *rows) {
  static uint64_t users[BATCH], items[BATCH];
  for (size_t i = 0; i < batch.count; i++) {
    users[i] = batch.at[i].user;
    items[i] = batch.at[i].item;
  }
  /* Without offsets, each id is a bag of its own. */
  KVScopeBags bags[TABLES];
  for (int t = 0; t < TABLES; t++) {
    const uint64_t *ids = t == USER || t == USER_BIAS ? users : items;
    bags[t] = (KVScopeBags){sizeof(KVScopeBags), .table = NAMES[t], .ids = ids, .num_ids = batch.count};
  }
  KVScopeLookupHandle lookup;
  MUST(KVScopeStartLookup(store, TABLES, bags, flags, &lookup));

  KVScopeMatrix outputs[TABLES];
  describe(rows, batch.count, outputs);
  MUST(KVScopeFinishLookup(lookup, 0, TABLES, outputs));
  return lookup;
}

static float predict(const Rows *rows) {
  float stars = rows->user_bias + rows->item_bias;
  for (int f = 0; f < FACTORS; f++) stars += rows->user[f] * rows->item[f];
  return stars;
}

/* The loss is the batch's mean of the squared error and the penalty. */
static void train_step(KVStoreHandle store, Ratings share, int workers) {
  static Rows rows[BATCH], gradients[BATCH];
  KVScopeLookupHandle lookup = look_up(store, share, 0, rows);

  /* The servers divide by the number of workers. */
  float scale = 2.0f * workers / BATCH;
  for (size_t i = 0; i < share.count; i++) {
    float error = predict(&rows[i]) - share.at[i].stars;
    for (int f = 0; f < FACTORS; f++) {
      gradients[i].user[f] = scale * (error * rows[i].item[f] + PENALTY * rows[i].user[f]);
      gradients[i].item[f] = scale * (error * rows[i].user[f] + PENALTY * rows[i].item[f]);
    }
    gradients[i].user_bias = gradients[i].item_bias = scale * error;
  }

  KVScopeMatrix matrices[TABLES];
  describe(gradients, share.count, matrices);
  MUST(KVScopeLookupBackward(lookup, TABLES, matrices));
  MUST(KVScopeFreeLookup(lookup));
  MUST(KVScopeStepTables(store, TABLES, NAMES));
}

/* The root of the mean squared error. It creates no rows. */
static double evaluate(KVStoreHandle store, Ratings ratings) {
  static Rows rows[BATCH];
  double squares = 0;
  for (size_t start = 0; start < ratings.count; start += BATCH) {
    size_t left = ratings.count - start;
    Ratings batch = {ratings.at + start, left < BATCH ? left : BATCH};
    MUST(KVScopeFreeLookup(look_up(store, batch, KVSCOPE_LOOKUP_EVALUATE, rows)));
    for (size_t i = 0; i < batch.count; i++) squares += pow(predict(&rows[i]) - batch.at[i].stars, 2);
  }
  return sqrt(squares / ratings.count);
}

/* Has rank 0 load the checkpoint, if there is one, and returns how many steps it holds. */
static uint64_t resume(KVStoreHandle store, int rank) {
  if (rank == 0 && access(CHECKPOINT, F_OK) == 0) MUST(KVScopeLoadCheckpoint(store, CHECKPOINT));
  MUST(MXKVStoreBarrier(store));
  uint64_t steps;
  MUST(KVScopeGetUpdateCount(store, NAMES[USER], &steps));
  if (rank == 0 && steps > 0) printf("resuming after step %" PRIu64 "\n", steps);
  return steps;
}

static void train(KVStoreHandle store, Ratings training, Ratings held_out, int epochs) {
  int rank, workers;
  MUST(MXKVStoreGetRank(store, &rank));
  MUST(MXKVStoreGetGroupSize(store, &workers));
  size_t first = BATCH * rank / workers, end = BATCH * (rank + 1) / workers;
  uint64_t batches = training.count / BATCH;

  /* The step alone decides the batch, so a checkpoint needs nothing but the tables. */
  for (uint64_t step = resume(store, rank); step < epochs * batches;) {
    train_step(store, (Ratings){training.at + step % batches * BATCH + first, end - first}, workers);
    step++;
    if (rank != 0) continue;
    if (step % STEPS_PER_SAVE == 0) {
      MUST(KVScopeSaveCheckpointEx(store, CHECKPOINT, TABLES, NAMES, KVSCOPE_SAVE_DELTA));
    }
    if (step % batches == 0) {
      printf("epoch %" PRIu64 ": held-out RMSE %.4f\n", step / batches, evaluate(store, held_out));
    }
  }
  if (rank == 0) MUST(KVScopeExportTables(store, EXPORT, TABLES, NAMES));
}

int main(int argc, char **argv) {
  setvbuf(stdout, NULL, _IOLBF, 0);
  int epochs = argc == 4 ? atoi(argv[3]) : DEFAULT_EPOCHS;
  if (argc < 3 || argc > 4 || epochs < 1) {
    fail("Usage: kvscope launch -n WORKERS -s SERVERS -- train_ratings RATINGS DIRECTORY [EPOCHS]\n"
         "Writes %s and %s into DIRECTORY, which the servers must share.", CHECKPOINT, EXPORT);
  }
  Ratings training = {0}, held_out = {0};
  read_ratings(argv[1], &training, &held_out);
  if ((mkdir(argv[2], 0777) != 0 && errno != EEXIST) || chdir(argv[2]) != 0) {
    fail("cannot use the directory %s: %s", argv[2], strerror(errno));
  }

  KVStoreHandle store;
  MUST(MXKVStoreCreate("dist_sync", &store));
  create_tables(store);
  train(store, training, held_out, epochs);
  MUST(MXKVStoreFree(store));
  free(training.at);
  free(held_out.at);
  return EXIT_SUCCESS;
}
