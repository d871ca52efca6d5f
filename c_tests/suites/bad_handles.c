/* Null, freed, made-up and wrongly typed handles, and null pointers, are errors and never crashes. */
#include "store.h"

static void check_no_array(void *bad, const char *cause) {
  int number;
  void *out;
  float value;
  FAILS(MXNDArraySyncCopyFromCPU(bad, &(float){0}, 1), cause);
  FAILS(MXNDArraySyncCopyToCPU(bad, &value, 1), cause);
  FAILS(MXNDArraySyncCopyFromNDArray(bad, VECTOR(1), -1), cause);
  FAILS(MXNDArraySyncCopyFromNDArray(VECTOR(1), bad, -1), cause);
  FAILS(MXNDArraySyncCheckFormat(bad, true), cause);
  FAILS(MXNDArrayWaitToRead(bad), cause);
  FAILS(MXNDArrayWaitToWrite(bad), cause);
  FAILS(MXNDArrayGetShapeEx(bad, &number, &(const int *){0}), cause);
  FAILS(MXNDArrayGetData(bad, &out), cause);
  FAILS(MXNDArrayGetDType(bad, &number), cause);
  FAILS(MXNDArrayGetContext(bad, &number, &number), cause);
  FAILS(MXNDArrayGetStorageType(bad, &number), cause);
  FAILS(MXNDArrayGetAuxType(bad, 0, &number), cause);
  FAILS(MXNDArrayGetAuxNDArray(bad, 0, &out), cause);
  FAILS(MXNDArrayGetDataNDArray(bad, &out), cause);
  FAILS(MXNDArraySlice(bad, 0, 1, &out), cause);
  FAILS(MXNDArrayAt(bad, 0, &out), cause);
  FAILS(MXNDArrayReshape(bad, 1, (int[]){1}, &out), cause);
  FAILS(MXNDArrayToDLPack(bad, &out), cause);
  if (bad) FAILS(MXNDArrayFree(bad), cause);
}

static void check_no_tables(void *bad, const char *cause) {
  const char *name = "a";
  uint64_t id = 1;
  KVScopeBags bags = {sizeof bags, name, &id, .num_ids = 1};
  KVScopeMatrix row = {sizeof row, &(float){0}, 1, 1, 0};
  KVScopeTableStats stats = {.struct_size = sizeof stats};
  FAILS(KVScopeCreateTable(bad, name, 1, 0, NULL, NULL), cause);
  FAILS(KVScopeStartLookup(bad, 1, &bags, 0, &(void *){0}), cause);
  FAILS(KVScopeStepTables(bad, 1, &name), cause);
  FAILS(KVScopeJoinTables(bad, 1, &name), cause);
  FAILS(KVScopeGetTableGradientNorms(bad, 1, &name, &(double){0}), cause);
  FAILS(KVScopeScaleTableGradients(bad, 1, &name, 1), cause);
  FAILS(KVScopeGetTableStats(bad, name, &stats), cause);
  FAILS(KVScopeGetTableIds(bad, name, &id, 1, &(size_t){0}), cause);
  FAILS(KVScopeSetTableRows(bad, name, &id, &row), cause);
  FAILS(KVScopeRemoveTableRows(bad, name, &id, 1), cause);
  FAILS(KVScopeExportTables(bad, "unwritten", 1, &name), cause);
  FAILS(KVScopeSaveCheckpointEx(bad, "unwritten", 1, &name, 0), cause);
  FAILS(KVScopeLoadCheckpointEx(bad, "unwritten", 1, &name, 0, NULL), cause);
}

static void check_no_store(void *bad, const char *cause) {
  int key = 0;
  const char *text;
  NDArrayHandle array = VECTOR(1);
  FAILS(MXKVStoreInit(bad, 1, &key, &array), cause);
  FAILS(MXKVStorePush(bad, 1, &key, &array, 0), cause);
  FAILS(MXKVStorePullEx(bad, 1, TEXTS("a"), &array, 0), cause);
  FAILS(MXKVStorePullRowSparse(bad, 1, &key, &array, &array, 0), cause);
  FAILS(MXKVStorePushPull(bad, 1, &key, 1, &key, &array, &array, 0), cause);
  FAILS(MXKVStoreBroadcast(bad, 1, &key, 1, &key, &array, &array, 0), cause);
  FAILS(MXKVStoreGetType(bad, &text), cause);
  FAILS(MXKVStoreGetRank(bad, &key), cause);
  FAILS(MXKVStoreGetGroupSize(bad, &key), cause);
  FAILS(MXKVStoreGetNumDeadNode(bad, 7, &key, 0), cause);
  FAILS(MXKVStoreBarrier(bad), cause);
  FAILS(MXKVStoreSetBarrierBeforeExit(bad, 0), cause);
  FAILS(MXKVStoreRunServer(bad, NULL, NULL), cause);
  FAILS(MXKVStoreSendCommmandToServers(bad, 9, ""), cause);
  FAILS(MXKVStoreSetGradientCompression(bad, 1, TEXTS("type"), TEXTS("2bit")), cause);
  FAILS(MXKVStoreSetServerProfilerState(bad, 1), cause);
  FAILS(MXSetProcessProfilerState(1, 1, bad), cause);
  FAILS(KVScopeSetOptimizer(bad, "sgd", 0, NULL, NULL), cause);
  FAILS(KVScopeUpdateOptimizer(bad, 0, NULL, NULL), cause);
  FAILS(KVScopeGetServerProfileStats(bad, &text, 0, 0, 0, 0), cause);
  check_no_tables(bad, cause);
  if (bad) FAILS(MXKVStoreFree(bad), cause);
}

static void check_no_lookup(void *bad, const char *cause) {
  KVScopeMatrix row = {sizeof row, &(float){0}, 1, 1, 0};
  FAILS(KVScopeFinishLookup(bad, 0, 1, &row), cause);
  FAILS(KVScopeLookupBackward(bad, 1, &row), cause);
  FAILS(KVScopeGetLookupWeightGradients(bad, 1, &row, &row.data), cause);
  if (bad) FAILS(KVScopeFreeLookup(bad), cause);
}

static void check_no_profiler_object(void *bad, const char *cause) {
  ProfileHandle out;
  FAILS(MXProfileCreateTask(bad, "a", &out), cause);
  FAILS(MXProfileCreateFrame(bad, "a", &out), cause);
  FAILS(MXProfileCreateCounter(bad, "a", &out), cause);
  FAILS(MXProfileSetMarker(bad, "a", "thread"), cause);
  FAILS(MXProfileDurationStart(bad), cause);
  FAILS(MXProfileDurationStop(bad), cause);
  FAILS(MXProfileSetCounter(bad, 1), cause);
  FAILS(MXProfileAdjustCounter(bad, 1), cause);
  FAILS(MXProfileDestroyHandle(bad), cause);
}

TEST(null_and_made_up_handles) {
  void (*const checks[])(void *, const char *) = {check_no_array, check_no_store, check_no_lookup,
                                                  check_no_profiler_object};
  for (size_t i = 0; i < COUNT(checks); i++) {
    checks[i](NULL, "null pointer");
    checks[i]((void *)0x1230, "0x1230 is not the handle");
  }
  OK(MXNDArrayFree(NULL));
  OK(MXKVStoreFree(NULL));
  OK(KVScopeFreeLookup(NULL));
}

TEST(handles_of_another_type) {
  ProfileHandle domain, task;
  OK(MXProfileCreateDomain("domain", &domain));
  OK(MXProfileCreateTask(domain, "task", &task));
  check_no_array(store(), "that of a store");
  check_no_array(domain, "that of a profiler domain");
  check_no_store(VECTOR(1), "that of an array");
  check_no_lookup(store(), "that of a store");
  check_no_profiler_object(store(), "that of a store");
  FAILS(MXProfileSetCounter(task, 1), "task", "counter");
  FAILS(MXProfileDurationStart(domain), "domain", "task");
  OK(MXProfileDestroyHandle(task));
  OK(MXProfileDestroyHandle(domain));
  HOLDS(pulled(key_with(VECTOR(3)), LIST(1)), 3);
}

TEST(freed_handles) {
  void *array, *local, *event;
  OK(MXNDArrayCreateNone(&array));
  OK(MXKVStoreCreate("local", &local));
  OK(MXProfileCreateEvent("event", &event));
  OK(MXNDArrayFree(array));
  OK(MXKVStoreFree(local));
  OK(MXProfileDestroyHandle(event));
  check_no_array(array, "freed");
  check_no_store(local, "freed");
  FAILS(MXProfileDurationStart(event), "freed");
  FAILS(MXProfileDestroyHandle(event), "freed");
}

TEST(the_handle_of_a_lookup) {
  void *local, *lookup;
  KVScopeBags bags = {sizeof bags, "table", &(uint64_t){1}, .num_ids = 1};
  OK(MXKVStoreCreate("local", &local));
  OK(KVScopeCreateTable(local, bags.table, 1, 0, NULL, NULL));
  OK(KVScopeStartLookup(local, 1, &bags, 0, &lookup));
  check_no_array(lookup, "that of a lookup");
  check_no_store(lookup, "that of a lookup");
  OK(KVScopeFreeLookup(lookup));
  check_no_lookup(lookup, "freed");
  OK(MXKVStoreFree(local));
}

TEST(null_pointers) {
  NDArrayHandle array = VECTOR(1), out;
  int number = 77;
  FAILS(MXGetVersion(NULL), "out", "null");
  FAILS(KVScopeGetVersion(NULL), "out", "null");
  FAILS(MXInitPSEnv(1, NULL, NULL), "keys", "null");
  FAILS(MXNDArrayCreate(NULL, 1, CPU, 0, 0, &out), "shape", "null");
  FAILS(MXNDArrayCreate((uint32_t[]){1}, 1, CPU, 0, 0, NULL), "out", "null");
  FAILS(MXNDArraySyncCopyFromCPU(array, NULL, 1), "data", "null");
  FAILS(MXNDArraySyncCopyToCPU(array, NULL, 1), "data", "null");
  FAILS(MXNDArrayGetShapeEx(array, &number, NULL), "out_pdata", "null");
  FAILS(MXNDArrayGetContext(array, &number, NULL), "out_dev_id", "null");
  FAILS(MXNDArrayGetData(array, NULL), "out_pdata", "null");
  FAILS(MXNDArrayReshape(array, 1, NULL, &out), "dims", "null");
  FAILS(MXNDArrayFromDLPack(NULL, &out), "dlpack", "null");
  FAILS(MXKVStoreCreate(NULL, &out), "type", "null");
  FAILS(MXKVStoreCreate("local", NULL), "out", "null");
  FAILS(MXKVStoreIsWorkerNode(NULL), "ret", "null");
  FAILS(MXSetProfilerConfig(1, TEXTS("filename"), TEXTS(NULL)), "vals[i]", "null");
  FAILS(MXAggregateProfileStatsPrint(NULL, 0), "out_str", "null");
  FAILS(MXProfileCreateDomain(NULL, &out), "domain", "null");
  FAILS(MXProfileCreateEvent("event", NULL), "out", "null");
  EQUAL(number, 77);
}
