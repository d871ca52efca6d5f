/* A large array in a job, whose copies overlap its sum. It needs the stand-in, to stop a copy half way. */
#include <semaphore.h>
#include <unistd.h>

#include "stand_in.h"
#include "work.h"

/* Six pieces and a bit, so that each of two servers has several. */
enum { LENGTH = 6300001 };

static NDArrayHandle counting(int factor) {
  int32_t *values = malloc(LENGTH * sizeof *values);
  for (int i = 0; i < LENGTH; i++) values[i] = i * factor;
  NDArrayHandle array = zeros(I32, LIST(LENGTH));
  OK(MXNDArraySyncCopyFromCPU(array, values, LENGTH));
  free(values);
  return array;
}

static void check_counts(NDArrayHandle array, int factor) {
  int32_t *values = malloc(LENGTH * sizeof *values);
  OK(MXNDArraySyncCopyToCPU(array, values, LENGTH));
  for (int i = 0; i < LENGTH; i++) EQUAL(values[i], i * factor);
  free(values);
}

TEST(every_element_arrives_whichever_way_it_goes) {
  NDArrayHandle array = counting((int)share()), output = zeros(I32, LIST(LENGTH));
  array_device = CPU;
  NDArrayHandle on_host = zeros(I32, LIST(LENGTH));
  array_device = GPU;
  int key = key_with(output), sum = (int)all_shares();
  OK(push_pull(ONE(key, array), ONE(key, on_host)));
  check_counts(on_host, sum);
  OK(push_pull(ONE(key, array), ONE(key, array)));
  OK(push(ONE(key, array), 0));
  OK(pull(ONE(key, output), 0));
  OK(push_pull(ONE(key, on_host), ENTRIES({key, array}, {key, on_host})));
  check_counts(output, sum * workers());
  check_counts(array, sum * workers());
}

typedef struct {
  sem_t has_stopped, may_go_on;
} Stop;

static void stop_at(void *argument) {
  Stop *stop = argument;
  sem_post(&stop->has_stopped);
  while (sem_wait(&stop->may_go_on) != 0) continue;
}

/* Starts a pushpull whose copy from the GPU stops after two pieces, and waits for the first piece of its sum. */
static void start_and_stop(Stop *stop, NDArrayHandle output) {
  NDArrayHandle source = zeros(F32, LIST(LENGTH)), front;
  fill(use_new_stream(), source, share());
  int key = key_with(output);
  OK(MXNDArraySlice(output, 0, 1000, &front));
  keep(front);
  CHECK(sem_init(&stop->has_stopped, 0, 0) == 0 && sem_init(&stop->may_go_on, 0, 0) == 0);
  OK(MXNDArrayWaitAll());
  stand_in_before_download(3, stop_at, stop);
  OK(push_pull(ONE(key, source), ONE(key, output)));
  sem_wait(&stop->has_stopped);
  for (int tries = 0; peek(front) != all_shares(); tries++, usleep(2000)) CHECK(tries < 10000);
  EQUAL(peek(output), 0);
}

TEST(the_start_of_a_sum_is_back_on_the_gpu_before_the_end_has_left_it) {
  static Stop stop;
  NDArrayHandle output = zeros(F32, LIST(LENGTH));
  start_and_stop(&stop, output);
  sem_post(&stop.may_go_on);
  OK(MXNDArrayWaitToRead(output));
  EQUAL(peek(output), all_shares());
}

/* This ends the job, and so the process. */
TEST(a_copy_that_fails_half_way_fails_the_job) {
  static Stop stop;
  NDArrayHandle output = zeros(F32, LIST(LENGTH));
  start_and_stop(&stop, output);
  MXKVStoreBarrier(store());
  if (rank() == 0) stand_in_fail("cuEventSynchronize", 1000, CUDA_ERROR_ILLEGAL_ADDRESS);
  sem_post(&stop.may_go_on);
  FAILS(MXNDArrayWaitToRead(output), "a push was cut short", "CUDA error 700");
  puts("the job has failed as it should");
  exit(EXIT_SUCCESS);
}
