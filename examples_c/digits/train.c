/* Data-parallel training on a parameter server. In each step every worker computes the gradients
 * of its own images, and the servers sum them, apply SGD and send back the new weights. It runs
 * on any backend: where the store only sums, each worker applies SGD for itself.
 *
 *     kvscope launch -n 2 -s 2 -- train_digits --profile-server-suffix server.json
 */
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "../must.h"
#include "network.h"
#include "profiling.h"

/* The workers share this many images in each step, so their number hardly changes the result. */
enum { IMAGES_PER_STEP = 64 };

/* The store's arrays, and the network's view of the same memory. */
typedef struct {
  NDArrayHandle arrays[TENSORS];
  Parameters values;
} Tensors;

typedef struct {
  Options options;
  KVStoreHandle store;
  /* The store that has the optimizer: that one if it can, and otherwise a local one. */
  KVStoreHandle updater;
  int rank, workers, batch_size;
  const char *keys[TENSORS];
  Tensors weights, gradients;
  Images training, held_out;
} Trainer;

static Tensors create_tensors(void) {
  Tensors tensors;
  for (int t = 0; t < TENSORS; t++) {
    void *data;
    MUST(MXNDArrayCreate(TENSOR_KINDS[t].shape, TENSOR_KINDS[t].ndim, 1, 0, 0, &tensors.arrays[t]));
    MUST(MXNDArrayGetData(tensors.arrays[t], &data));
    tensors.values.tensor[t] = data;
  }
  return tensors;
}

/* Store calls return at once. Only after this may the network touch the arrays' memory. */
static void wait_for(const Tensors *tensors) {
  for (int t = 0; t < TENSORS; t++) MUST(MXNDArrayWaitToWrite(tensors->arrays[t]));
}

static bool join_job(Trainer *trainer) {
  MUST(MXKVStoreCreate(trainer->options.store, &trainer->store));
  MUST(MXKVStoreGetRank(trainer->store, &trainer->rank));
  MUST(MXKVStoreGetGroupSize(trainer->store, &trainer->workers));
  trainer->batch_size = (IMAGES_PER_STEP + trainer->workers - 1) / trainer->workers;
  if (trainer->options.slow_rank >= trainer->workers) {
    fprintf(stderr, "--slow-rank is %d, but the last rank is %d\n", trainer->options.slow_rank,
            trainer->workers - 1);
    return false;
  }
  if (trainer->training.count < trainer->workers * trainer->batch_size) {
    fprintf(stderr, "%s has too few images for one step\n", trainer->options.data);
    return false;
  }
  return true;
}

/* Sets the optimizer, and gives every worker rank 0's first weights. */
static void share_model(Trainer *trainer) {
  char mean[32];
  snprintf(mean, sizeof mean, "%.17g", 1.0 / (trainer->workers * trainer->batch_size));
  const char *settings[] = {"learning_rate", "momentum", "wd", "rescale_grad"};
  const char *values[] = {"0.1", "0.9", "0.0001", mean};
  int store_updates;
  MUST(KVScopeIsCapable(trainer->store, "optimizer", &store_updates));
  trainer->updater = trainer->store;
  if (!store_updates) MUST(MXKVStoreCreate("local", &trainer->updater));
  MUST(KVScopeSetOptimizer(trainer->updater, "sgd", 4, settings, values));

  for (int t = 0; t < TENSORS; t++) trainer->keys[t] = TENSOR_KINDS[t].name;
  trainer->weights = create_tensors();
  trainer->gradients = create_tensors();
  if (trainer->rank == 0) randomise(&trainer->weights.values);
  MUST(MXKVStoreBroadcastEx(trainer->store, TENSORS, trainer->keys, TENSORS, trainer->keys,
                            trainer->weights.arrays, trainer->weights.arrays, 0));
  if (!store_updates) MUST(MXKVStoreInitEx(trainer->updater, TENSORS, trainer->keys, trainer->weights.arrays));
  wait_for(&trainer->weights);
}

/* Has rank 0 load the checkpoint, if there is one, and returns how many steps it holds. */
static int resume(Trainer *trainer) {
  const char *path = trainer->options.checkpoint;
  if (!*path) return 0;
  if (trainer->rank == 0 && access(path, F_OK) == 0) MUST(KVScopeLoadCheckpoint(trainer->store, path));
  MUST(MXKVStoreBarrier(trainer->store));
  MUST(MXKVStorePullEx(trainer->store, TENSORS, trainer->keys, trainer->weights.arrays, 0));
  uint64_t updates;
  MUST(KVScopeGetUpdateCount(trainer->store, trainer->keys[0], &updates));
  /* In an asynchronous store each push is an update, so nobody may push until all have asked. */
  MUST(MXKVStoreBarrier(trainer->store));
  return (int)(strstr(trainer->options.store, "async") ? updates / (uint64_t)trainer->workers : updates);
}

/* Returns the loss of this worker's images. The marks cost next to nothing while nothing records. */
static double train_step(Trainer *trainer, int step) {
  const Image *batch[IMAGES_PER_STEP];
  Activations activations[IMAGES_PER_STEP];
  int size = trainer->batch_size;

  MUST(KVScopeMarkPhase("data"));
  pick_batch(&trainer->training, step, trainer->rank, trainer->workers, size, batch);
  if (trainer->rank == trainer->options.slow_rank) {
    int ms = trainer->options.slow_ms;
    nanosleep(&(struct timespec){ms / 1000, ms % 1000 * 1000000L}, NULL);
  }

  MUST(KVScopeMarkPhase("forward"));
  double loss = forward(&trainer->weights.values, batch, size, activations);

  MUST(KVScopeMarkPhase("backward"));
  backward(&trainer->weights.values, batch, size, activations, &trainer->gradients.values);

  MUST(KVScopeMarkPhase("exchange"));
  if (trainer->updater != trainer->store) {
    MUST(MXKVStorePushPullEx(trainer->store, TENSORS, trainer->keys, TENSORS, trainer->keys,
                             trainer->gradients.arrays, trainer->gradients.arrays, 0));
  }
  MUST(MXKVStorePushPullEx(trainer->updater, TENSORS, trainer->keys, TENSORS, trainer->keys,
                           trainer->gradients.arrays, trainer->weights.arrays, 0));
  wait_for(&trainer->weights);
  wait_for(&trainer->gradients);

  MUST(KVScopeMarkStep());
  return loss;
}

static void train(Trainer *trainer) {
  int steps_per_epoch = trainer->training.count / (trainer->workers * trainer->batch_size);
  int first_epoch = resume(trainer) / steps_per_epoch;
  if (trainer->rank == 0 && first_epoch > 0) printf("resuming after epoch %d\n", first_epoch);
  MUST(KVScopeMarkStep()); /* The first step begins here. */
  for (int epoch = first_epoch; epoch < trainer->options.epochs; epoch++) {
    double loss = 0;
    for (int i = 0; i < steps_per_epoch; i++) loss += train_step(trainer, epoch * steps_per_epoch + i);
    if (trainer->rank != 0) continue;
    if (*trainer->options.checkpoint) MUST(KVScopeSaveCheckpoint(trainer->store, trainer->options.checkpoint));
    printf("epoch %2d: loss %.6f\n", epoch + 1, loss / steps_per_epoch);
  }
}

/* Reports the held-out accuracy, and returns whether it is high enough. */
static bool evaluate(const Trainer *trainer) {
  ProfileHandle span = begin_span("evaluate");
  double reached = accuracy(&trainer->weights.values, &trainer->held_out);
  end_span(span);
  printf("held-out accuracy: %.2f%% of %d images\n", 100 * reached, trainer->held_out.count);
  if (reached >= trainer->options.min_accuracy) return true;
  fprintf(stderr, "that is below --min-accuracy %g\n", trainer->options.min_accuracy);
  return false;
}

int main(int argc, char **argv) {
  static Trainer trainer;
  setvbuf(stdout, NULL, _IOLBF, 0);
  trainer.options = parse_options(argc, argv);
  if (!load_digits(trainer.options.data, &trainer.training, &trainer.held_out)) return EXIT_FAILURE;
  if (!join_job(&trainer)) return EXIT_FAILURE;

  start_profiling(&trainer.options, trainer.store, trainer.rank);
  share_model(&trainer);
  train(&trainer);
  bool good_enough = trainer.rank != 0 || evaluate(&trainer);
  stop_profiling(&trainer.options, trainer.store, trainer.rank);

  for (int t = 0; t < TENSORS; t++) {
    MUST(MXNDArrayFree(trainer.weights.arrays[t]));
    MUST(MXNDArrayFree(trainer.gradients.arrays[t]));
  }
  if (trainer.updater != trainer.store) MUST(MXKVStoreFree(trainer.updater));
  MUST(MXKVStoreFree(trainer.store));
  return good_enough ? EXIT_SUCCESS : EXIT_FAILURE;
}
