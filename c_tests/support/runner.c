/* Runs suites in the order given:  suites SUITE[,SUITE]... [STORE_TYPE [numbers|names [gpu]]] */
#include "store.h"

typedef struct {
  const char *file, *name;
  void (*run)(void);
} Test;

static Test tests[512];
static size_t test_count;

void add_test(const char *file, const char *name, void (*run)(void)) {
  CHECK(test_count < COUNT(tests));
  tests[test_count++] = (Test){strrchr(file, '/') + 1, name, run};
}

static void run_suite(const char *suite) {
  char file[128];
  snprintf(file, sizeof file, "%s.c", suite);
  int ran = 0;
  for (const Test *test = tests; test < tests + test_count; test++) {
    if (strcmp(test->file, file) != 0) continue;
    printf("%s: %s\n", suite, test->name);
    test->run();
    OK(MXNDArrayWaitAll());
    free_arrays();
    ran++;
  }
  if (ran == 0) fail_at(HERE, "there is no suite %s", suite);
}

int main(int argc, char **argv) {
  setvbuf(stdout, NULL, _IOLBF, 0);
  CHECK(argc >= 2);
  choose_store(argc > 2 ? argv[2] : "local", argc > 3 && strcmp(argv[3], "names") == 0);
  if (argc > 4 && strcmp(argv[4], "gpu") == 0) array_device = GPU;
  for (char *suite; (suite = strsep(&argv[1], ","));) run_suite(suite);
  free_store();
  OK(MXNotifyShutdown());
  return EXIT_SUCCESS;
}
