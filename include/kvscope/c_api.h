/* kvscope: MXNet 1.9.1's KVStore and profiler C API, with a few additions.
 *
 * A function that returns int returns 0 on success. On failure it returns -1, changes nothing unless
 * it says otherwise, and leaves a message for MXGetLastError. Any thread may call any function.
 * Text is UTF-8. A null pointer and a wrong or freed handle are errors, never crashes.
 *
 * This file is generated from src/ffi. To update it, run: UPDATE_HEADER=1 cargo test --test header
 */

#ifndef KVSCOPE_C_API_H
#define KVSCOPE_C_API_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/** MXNet's name for a count or an extent. */
typedef uint32_t mx_uint;

/**
 * The flag of a save that adds to the checkpoint at its path only the tables' rows that have changed or gone since then.
 */
#define KVSCOPE_SAVE_DELTA 1

/**
 * The flag of a load that takes what fits, and leaves the rest of the store as it is.
 */
#define KVSCOPE_LOAD_PARTIAL 1

/**
 * The kind of a call that was wrong, and would be again. Everything else goes on.
 */
#define KVSCOPE_ERROR_REFUSED 1

/**
 * The kind of a call that has had no effect, and may succeed if it is made again.
 */
#define KVSCOPE_ERROR_TRY_AGAIN 2

/**
 * The kind of a call that failed because its job has ended. So will every later one.
 */
#define KVSCOPE_ERROR_JOB_FAILED 3

/**
 * The kind of a call for which this process, or a server, had too little memory or too few descriptors.
 */
#define KVSCOPE_ERROR_EXHAUSTED 4

/**
 * A bag's result is the sum of its rows.
 */
#define KVSCOPE_POOL_SUM 0

/**
 * A bag's result is the mean of its rows.
 */
#define KVSCOPE_POOL_MEAN 1

/**
 * The flag of a lookup for evaluation. It creates no row, and counts as no use of one.
 */
#define KVSCOPE_LOOKUP_EVALUATE 1

/**
 * An array. Free it with `MXNDArrayFree`.
 */
typedef void *NDArrayHandle;

/**
 * A dense array that a backend reads and replaces. It lasts until the callback returns.
 */
typedef struct KVScopeTensor {
  /**
   * The size of this struct. Later versions add fields only at the end.
   */
  size_t struct_size;
  /**
   * The elements, in row-major order.
   */
  void *data;
  size_t elements;
  size_t bytes;
  /**
   * Numbered as for `MXNDArrayCreateEx`.
   */
  int dtype;
  size_t ndim;
  const size_t *shape;
} KVScopeTensor;

/**
 * A backend's callbacks. Each returns null on success, or else a message that lasts until its next
 * call. A store makes one call at a time. An integer key arrives as its decimal digits.
 */
typedef struct KVScopeBackend {
  /**
   * Set it to `sizeof(KVScopeBackend)`. Later versions add fields only at the end.
   */
  size_t struct_size;
  /**
   * Passed to `create`.
   */
  void *context;
  /**
   * Makes a store: sets `*state`, which the other callbacks get, and `*rank` and `*workers`, which
   * start as 0 and 1. It may be null, and then the state is `context`.
   */
  const char *(*create)(void *context, void **state, int *rank, int *workers);
  /**
   * Ends a store. It may be null.
   */
  void (*destroy)(void *state);
  /**
   * Replaces `value` with rank 0's.
   */
  const char *(*broadcast)(void *state, const char *key, const struct KVScopeTensor *value);
  /**
   * Replaces `value` with the sum of every worker's or, under an optimizer, with the updated weights.
   */
  const char *(*pushpull)(void *state, const char *key, const struct KVScopeTensor *value, int priority);
  /**
   * Takes the arguments of `KVScopeSetOptimizer`. It is null if the backend has no optimizer.
   */
  const char *(*set_optimizer)(void *state,
                               const char *name,
                               int n,
                               const char *const *keys,
                               const char *const *vals);
  /**
   * Saves the optimizer's state. It may be null.
   */
  const char *(*save)(void *state, const char *path);
  /**
   * Loads the optimizer's state. It may be null.
   */
  const char *(*load)(void *state, const char *path);
} KVScopeBackend;

/**
 * A store. Free it with `MXKVStoreFree`.
 */
typedef void *KVStoreHandle;

/**
 * Changes `local`, the stored value of `key`, given `recv`, the sum of the pushes. It must free
 * both arrays. On a server they are that server's share, flattened. `local` is always dense.
 */
typedef void (*MXKVStoreUpdater)(int key, NDArrayHandle recv, NDArrayHandle local, void *handle);

/**
 * As `MXKVStoreUpdater`, for a string key.
 */
typedef void (*MXKVStoreStrUpdater)(const char *key, NDArrayHandle recv, NDArrayHandle local, void *handle);

/**
 * Handles a command from `MXKVStoreSendCommmandToServers`. `body` lasts until it returns.
 */
typedef void (*MXKVStoreServerController)(int head, const char *body, void *controller_handle);

/**
 * A pointer to DLPack's `DLManagedTensor`.
 */
typedef void *DLManagedTensorHandle;

/**
 * A step that a worker has begun.
 */
typedef struct KVScopeStep {
  /**
   * The caller sets this to `sizeof(KVScopeStep)`.
   */
  size_t struct_size;
  /**
   * The job's number for the step, from 0.
   */
  uint64_t step;
  /**
   * How many workers take part in it.
   */
  uint32_t workers;
  /**
   * This worker's place among them, in the order of their ranks.
   */
  uint32_t place;
  /**
   * How many of them have joined at this boundary.
   */
  uint32_t newcomers;
  /**
   * Whether this worker is one of those.
   */
  int is_newcomer;
} KVScopeStep;

/**
 * The bags of ids that a lookup asks of one table. All pointers are to host memory.
 */
typedef struct KVScopeBags {
  /**
   * `sizeof(KVScopeBags)`.
   */
  size_t struct_size;
  /**
   * The table's name.
   */
  const char *table;
  /**
   * The ids of all bags, one bag after another.
   */
  const uint64_t *ids;
  /**
   * How many ids there are.
   */
  size_t num_ids;
  /**
   * Where each bag begins in `ids`. The first is 0, and none is less than the one before. If this is null, each id
   * is a bag.
   */
  const int64_t *offsets;
  /**
   * How many offsets there are.
   */
  size_t num_bags;
  /**
   * A factor for each id's row, or null. It needs `KVSCOPE_POOL_SUM`.
   */
  const float *weights;
  /**
   * Null, or an id that is left out of every bag. It gets no row.
   */
  const uint64_t *padding_id;
  /**
   * One of `KVSCOPE_POOL_...`. An empty bag gives zeros.
   */
  int pooling;
} KVScopeBags;

/**
 * A lookup in some tables. Free it with `KVScopeFreeLookup`.
 */
typedef void *KVScopeLookupHandle;

/**
 * Rows of floats in host memory.
 */
typedef struct KVScopeMatrix {
  /**
   * `sizeof(KVScopeMatrix)`.
   */
  size_t struct_size;
  /**
   * The first row.
   */
  float *data;
  /**
   * How many rows there are.
   */
  size_t rows;
  /**
   * How many floats each has.
   */
  size_t width;
  /**
   * How many floats lie from the start of one row to the next, or 0 for `width`.
   */
  size_t stride;
} KVScopeMatrix;

/**
 * A domain, task, frame, event or counter. Free it with `MXProfileDestroyHandle`.
 */
typedef void *ProfileHandle;

/**
 * What `KVScopeGetTableStats` tells of a table. Each number is for all servers together.
 */
typedef struct KVScopeTableStats {
  /**
   * Set this to `sizeof(KVScopeTableStats)` before the call.
   */
  size_t struct_size;
  /**
   * The rows that it holds.
   */
  uint64_t rows;
  /**
   * The memory of those rows, their optimizer's state, their index and the candidates.
   */
  uint64_t bytes;
  /**
   * Its steps so far, with those before a loaded checkpoint.
   */
  uint64_t steps;
  /**
   * The rows that this job has created.
   */
  uint64_t created;
  /**
   * The rows that it has dropped to make room.
   */
  uint64_t evicted;
  /**
   * The rows that it has dropped after `expire_after` steps without use.
   */
  uint64_t expired;
  /**
   * The ids that are being counted towards `admit_after`.
   */
  uint64_t candidates;
} KVScopeTableStats;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Creates a float32 array, as `MXNDArrayCreateEx` does with `dtype` 0.
 */
int MXNDArrayCreate(const uint32_t *shape,
                    uint32_t ndim,
                    int dev_type,
                    int dev_id,
                    int delay_alloc,
                    NDArrayHandle *out);

/**
 * Creates a dense array of zeros with the `ndim` extents in `shape`.
 *
 * `dev_type` is 1 (CPU), 2 (the CUDA GPU `dev_id`), 3 (page-locked, if there is such a GPU) or 5
 * (shared, which is the same as 1). `dtype` is
 * 0 float32, 1 float64, 2 float16, 3 uint8, 4 int32, 5 int8, 6 int64, 7 bool or 12 bfloat16.
 * `delay_alloc` has no effect, because a large array takes memory only as it is filled.
 */
int MXNDArrayCreateEx(const uint32_t *shape,
                      uint32_t ndim,
                      int dev_type,
                      int dev_id,
                      int delay_alloc,
                      int dtype,
                      NDArrayHandle *out);

/**
 * As `MXNDArrayCreateEx`, with 64-bit extents.
 */
int MXNDArrayCreateEx64(const int64_t *shape,
                        int ndim,
                        int dev_type,
                        int dev_id,
                        int delay_alloc,
                        int dtype,
                        NDArrayHandle *out);

/**
 * Creates a placeholder with no shape, type or values. It can only be described and freed.
 */
int MXNDArrayCreateNone(NDArrayHandle *out);

/**
 * Frees a handle. The memory lasts until its views and unfinished operations are done with it.
 * A null handle is ignored.
 */
int MXNDArrayFree(NDArrayHandle handle);

/**
 * Waits for the operations that read or write the array, and fills it from `data`. `size` counts
 * elements, and must be the array's own count.
 */
int MXNDArraySyncCopyFromCPU(NDArrayHandle handle, const void *data, size_t size);

/**
 * Waits for the operations that write the array, and copies it to `data`. `size` counts elements,
 * and must be the array's own count. Fails if one of those operations did.
 */
int MXNDArraySyncCopyToCPU(NDArrayHandle handle, void *data, size_t size);

/**
 * Waits for the operations that write the array. Fails if one of them did.
 */
int MXNDArrayWaitToRead(NDArrayHandle handle);

/**
 * Waits for the operations that read or write the array. Fails if one that writes it did.
 */
int MXNDArrayWaitToWrite(NDArrayHandle handle);

/**
 * Waits for every operation issued so far. Fails if one did and no other call has reported that.
 */
int MXNDArrayWaitAll(void);

/**
 * As `MXNDArrayGetShapeEx`, with unsigned numbers.
 */
int MXNDArrayGetShape(NDArrayHandle handle, uint32_t *out_dim, const uint32_t **out_pdata);

/**
 * Stores the number of dimensions in `*out_dim` and the address of the extents in `*out_pdata`.
 * They stay valid until this thread next asks for a shape.
 */
int MXNDArrayGetShapeEx(NDArrayHandle handle, int *out_dim, const int **out_pdata);

/**
 * As `MXNDArrayGetShapeEx`, with 64-bit extents.
 */
int MXNDArrayGetShapeEx64(NDArrayHandle handle, int *out_dim, const int64_t **out_pdata);

/**
 * Stores the address of the array's elements in `*out_pdata`. Call `MXNDArrayWaitToRead` or
 * `MXNDArrayWaitToWrite` before touching them. A dense array's elements never move. For a
 * row-sparse array this waits, and gives its stored rows, to read until it is next written.
 * On a GPU the address is the GPU's, and a row-sparse array has none.
 */
int MXNDArrayGetData(NDArrayHandle handle, void **out_pdata);

/**
 * Stores the element type, numbered as for `MXNDArrayCreateEx`, in `*out_dtype`.
 */
int MXNDArrayGetDType(NDArrayHandle handle, int *out_dtype);

/**
 * Stores the device type and id that the array was created with.
 */
int MXNDArrayGetContext(NDArrayHandle handle, int *out_dev_type, int *out_dev_id);

/**
 * Creates a view of the rows from `slice_begin` up to, but not including, `slice_end`. A view
 * shares its array's memory, and its place in the order of operations.
 */
int MXNDArraySlice(NDArrayHandle handle, uint32_t slice_begin, uint32_t slice_end, NDArrayHandle *out);

/**
 * As `MXNDArraySlice`, with 64-bit rows.
 */
int MXNDArraySlice64(NDArrayHandle handle, int64_t slice_begin, int64_t slice_end, NDArrayHandle *out);

/**
 * Creates a view of row `idx`, without the first dimension. A vector's row has the shape (1).
 */
int MXNDArrayAt(NDArrayHandle handle, uint32_t idx, NDArrayHandle *out);

/**
 * As `MXNDArrayAt`, with a 64-bit row.
 */
int MXNDArrayAt64(NDArrayHandle handle, int64_t idx, NDArrayHandle *out);

/**
 * Creates a view with the `ndim` extents in `dims`. An extent of 0 copies the array's own, and one
 * extent may be -1 for whatever is left. The view may have fewer elements than the array.
 */
int MXNDArrayReshape(NDArrayHandle handle, int ndim, int *dims, NDArrayHandle *out);

/**
 * As `MXNDArrayReshape`, with 64-bit extents. Also, -2 copies all remaining extents, -3 merges the
 * next two, and -4 splits the next into the two that follow. `reverse` matches from the right.
 */
int MXNDArrayReshape64(NDArrayHandle handle, int ndim, int64_t *dims, bool reverse, NDArrayHandle *out);

/**
 * Makes `MXKVStoreCreate` know a store type `name`, in any letter case. The table is copied. The
 * name is letters, digits and underscores, and must be new. See docs/backends.md.
 */
int KVScopeRegisterBackend(const char *name, const struct KVScopeBackend *backend);

/**
 * Stores 1 in `*out` if the store has an optional ability, and otherwise 0. One is `optimizer`:
 * whether `KVScopeSetOptimizer` works. Without it, update the weights locally. The other is `elastic`:
 * whether workers may join and leave its job.
 */
int KVScopeIsCapable(KVStoreHandle handle, const char *capability, int *out);

/**
 * As `MXKVStoreSetUpdaterEx` with no `str_updater`.
 */
int MXKVStoreSetUpdater(KVStoreHandle handle, MXKVStoreUpdater updater, void *updater_handle);

/**
 * Makes the store update its values through callbacks, in place of any optimizer.
 *
 * A local store calls them on the thread that pushes. A server calls them on the thread in
 * `MXKVStoreRunServer`; a worker never does. A string key goes to `updater`, as its position in
 * the order of initialisation, if `str_updater` is null or the key came from a stock worker.
 */
int MXKVStoreSetUpdaterEx(KVStoreHandle handle,
                          MXKVStoreUpdater updater,
                          MXKVStoreStrUpdater str_updater,
                          void *updater_handle);

/**
 * Runs this process's server or scheduler on the calling thread until the job ends. Fails if the
 * job does. `controller` may be null; otherwise it gets the workers' commands, on this thread.
 */
int MXKVStoreRunServer(KVStoreHandle handle, MXKVStoreServerController controller, void *controller_handle);

/**
 * Saves every key's value, and every optimizer with its settings, state and counts, to a safetensors
 * file on this machine. The file replaces any earlier one only once it is whole and on disk. The servers write the
 * rows of growing tables into the directory `PATH.tables`, which they must share with this worker.
 *
 * One worker makes the call. It waits for that worker's operations, so in a synchronous store the
 * file shows every key and table after that worker's last push or step. Stock MXNet servers cannot do this.
 */
int KVScopeSaveCheckpoint(KVStoreHandle handle,
                          const char *path);

/**
 * As `KVScopeSaveCheckpoint`, for the `num` keys and tables in `names`, or for all if that is null.
 *
 * `flags` is 0 or `KVSCOPE_SAVE_DELTA`. Keys are always written whole. So is a table that was not last saved to this
 * path or loaded from it, and one whose deltas have outgrown it.
 */
int KVScopeSaveCheckpointEx(KVStoreHandle handle,
                            const char *path,
                            uint32_t num,
                            const char *const *names,
                            int flags);

/**
 * Loads a file from `KVScopeSaveCheckpoint`, on any number of servers. The store must have the same
 * keys and tables, with the same shapes and types. A damaged or mismatched checkpoint changes nothing.
 *
 * One worker makes the call. The others should wait for it in `MXKVStoreBarrier`, and then pull.
 */
int KVScopeLoadCheckpoint(KVStoreHandle handle, const char *path);

/**
 * As `KVScopeLoadCheckpoint`, for the `num` keys and tables in `names`, or for all if that is null.
 *
 * `flags` is 0 or `KVSCOPE_LOAD_PARTIAL`. Unless it is null, `*differences` gets a JSON object with three lists of
 * names: `missing` from the checkpoint, `unexpected` in it, and `mismatched` in shape or type. The text stays
 * valid until this thread's next call that returns text.
 */
int KVScopeLoadCheckpointEx(KVStoreHandle handle,
                            const char *path,
                            uint32_t num,
                            const char *const *names,
                            int flags,
                            const char **differences);

/**
 * Waits for this worker's operations, and stores in `*out` how many times `key` has been updated,
 * counting the updates before a loaded checkpoint. Write an integer key in decimal. For a table it is the
 * number of steps. After a load, this tells every worker which step to resume from.
 */
int KVScopeGetUpdateCount(KVStoreHandle handle, const char *key, uint64_t *out);

/**
 * Names the CUDA stream, a `CUstream` or `cudaStream_t`, on which this thread queues its work for
 * GPU `dev_id`. The thread's later calls read and write that GPU's arrays only after the work that
 * was queued there before them. At first it is null, the default stream. Name another before
 * destroying it.
 */
int KVScopeSetStream(int dev_id, void *stream);

/**
 * Creates a `DLManagedTensor` that shares a dense array's memory and keeps it alive until its
 * deleter is called. Wait for the array before touching the memory.
 */
int MXNDArrayToDLPack(NDArrayHandle handle, DLManagedTensorHandle *out_dlpack);

/**
 * As `MXNDArrayFromDLPackEx` with `transient_handle` false.
 */
int MXNDArrayFromDLPack(DLManagedTensorHandle dlpack, NDArrayHandle *out_handle);

/**
 * Creates an array over the memory of a contiguous CPU or CUDA tensor. On success the array owns the
 * tensor, and calls its deleter, from any thread, when the memory is no longer used. With
 * `transient_handle` the struct itself may go once this returns, and the deleter gets a copy.
 */
int MXNDArrayFromDLPackEx(DLManagedTensorHandle dlpack, bool transient_handle, NDArrayHandle *out_handle);

/**
 * Calls a `DLManagedTensor`'s deleter, if it has one. A null tensor is ignored.
 */
int MXNDArrayCallDLPackDeleter(DLManagedTensorHandle dlpack);

/**
 * Begins a step. In a job with `KVSCOPE_MIN_WORKERS`, every worker must call it at the top of each step, because new
 * workers are let in only there.
 *
 * It usually just counts. While a worker waits to join, or the job is below its minimum, it waits for this worker's
 * operations in all stores, and for the other workers to reach the same boundary.
 */
int KVScopeNextStep(KVStoreHandle handle,
                    struct KVScopeStep *out);

/**
 * Stores in `*count` how many workers take part in rounds now. The first `capacity` of their ranks go to `ranks`, ascending.
 */
int KVScopeGetMembers(KVStoreHandle handle,
                      uint32_t *ranks,
                      size_t capacity,
                      size_t *count);

/**
 * Whether this worker has joined a running job, and has yet to return from `KVScopeNextStep`.
 *
 * Until then it can run the program's set-up without disturbing the job. Initialising a key only looks it up. Setting an
 * optimizer, a barrier, loading a checkpoint and editing a table's rows do nothing. A push is an error.
 */
int KVScopeIsLate(KVStoreHandle handle,
                  int *out);

/**
 * Waits for this worker's operations, and stores how many workers pushed in the last round of a key or a table. An
 * integer key is written in decimal.
 *
 * A lost worker's last push may have reached only some of a key's shards. The count is then the least.
 */
int KVScopeGetContributors(KVStoreHandle handle,
                           const char *key,
                           uint32_t *out);

/**
 * From now on, the servers divide each round's sum by the number of workers that have pushed in it, before any optimizer
 * sees it. That holds for the `num` keys in `keys`, or if that is null for every float key of the store, later ones too.
 *
 * Tables are always averaged. The job must have only kvscope's nodes.
 */
int KVScopeAverageKeys(KVStoreHandle handle,
                       uint32_t num,
                       const char *const *keys);

/**
 * Returns the message of this thread's latest failed call, or an empty string. It stays valid
 * until the thread's next failure.
 */
const char *MXGetLastError(void);

/**
 * Returns the kind of this thread's latest failed call, as one of `KVSCOPE_ERROR_...`, or 0 if none has
 * failed. Later versions may add kinds.
 */
int KVScopeGetLastErrorKind(void);

/**
 * Stores the version of MXNet whose API this library has, 10901, in `*out`.
 */
int MXGetVersion(int *out);

/**
 * Stores kvscope's own version, such as "1.2.3", in `*out`. The text is never freed.
 */
int KVScopeGetVersion(const char **out);

/**
 * Waits for every operation issued so far, and flushes the profiler. The library stays usable.
 */
int MXNotifyShutdown(void);

/**
 * Ends this worker's job as a failure, and tells the other nodes the `reason`. Every unfinished
 * operation fails, and none touches an array once this has succeeded. Without a distributed store it
 * does nothing.
 */
int KVScopeAbort(const char *reason);

/**
 * Has every call that waits for a job run `check` on its own thread, about every 50 ms. A result
 * other than 0 acts as `KVScopeAbort("interrupted")`. A null `check` removes the last one.
 */
int KVScopeSetInterruptCheck(int (*check)(void));

/**
 * Sets `num_vars` settings, such as `DMLC_ROLE`, in place of the environment variables of the
 * same names. Call it before creating a store. The process's environment does not change.
 */
int MXInitPSEnv(uint32_t num_vars, const char **keys, const char **vals);

/**
 * Asks for the rows of `num` tables' bags, in one request for each server, and returns without waiting. A table may
 * come more than once. The bags are copied. If any is malformed, nothing is sent.
 *
 * `flags` is 0 or `KVSCOPE_LOOKUP_EVALUATE`. The rows show every step that this worker has made so far.
 */
int KVScopeStartLookup(KVStoreHandle handle,
                       uint32_t num,
                       const struct KVScopeBags *bags,
                       int flags,
                       KVScopeLookupHandle *out);

/**
 * Waits for a lookup's rows, and writes each bag's result to a row of `outputs[i]`, for each of its `num` tables.
 * Outputs may be columns of one array. A lookup is finished once.
 *
 * To prefetch, start the next batch's lookup before this batch's step. If this worker has stepped one of the
 * tables more than `max_staleness` times since the start, the rows are fetched again.
 */
int KVScopeFinishLookup(KVScopeLookupHandle lookup,
                        uint32_t max_staleness,
                        uint32_t num,
                        const struct KVScopeMatrix *outputs);

/**
 * Takes the gradients of a finished lookup's `num` outputs, and adds those of their rows to what the next
 * `KVScopeStepTables` sends. An output whose gradient has a null `data` has none. If any gradient has the wrong shape,
 * none is added.
 */
int KVScopeLookupBackward(KVScopeLookupHandle lookup,
                          uint32_t num,
                          const struct KVScopeMatrix *gradients);

/**
 * Takes the same gradients as `KVScopeLookupBackward`, and gives those of the bags' `weights`. For each table,
 * `weight_gradients[i]` is null or has room for one for each id. The rows' gradients stay as they are.
 */
int KVScopeGetLookupWeightGradients(KVScopeLookupHandle lookup,
                                    uint32_t num,
                                    const struct KVScopeMatrix *gradients,
                                    float *const *weight_gradients);

/**
 * Frees a lookup, finished or not. A null handle is ignored.
 */
int KVScopeFreeLookup(KVScopeLookupHandle lookup);

/**
 * Ends a training step, and the calling thread's phase. The step is recorded as a span from the
 * process's previous mark, named `step N`. N counts the marks from 0, whether or not anything records,
 * so mark once before the first step to make that `step 1`.
 */
int KVScopeMarkStep(void);

/**
 * Ends the calling thread's phase, and begins one with this name, such as `data`, `forward`, `backward`
 * or `optimizer`. A null `name` only ends it.
 */
int KVScopeMarkPhase(const char *name);

/**
 * Says that training goes on while the calling thread waits, as it does beside a thread that only completes
 * futures. From now on that thread's waits and barriers are not recorded as time that the worker is blocked.
 */
int KVScopeMarkBackgroundThread(void);

/**
 * Says that the worker begins to wait for other workers outside the library, as in another library's collective, or
 * with `is_blocked` 0 that such a wait has ended. Its summary counts that time as blocked, and not as its own. Waits may
 * overlap, and any thread may end one. It adds nothing to a capture.
 */
int KVScopeMarkBlocked(int is_blocked);

/**
 * Says that the program's own optimizer has updated its weights. If the program marks no steps, its summary then ends a
 * step only at such an update, however often a key has been pushed in between. It adds nothing to a capture.
 */
int KVScopeMarkUpdate(void);

/**
 * Gives the time on the profiler's clock, or 0 while nothing records. It has no unit, and is only
 * for `KVScopeRecordSpan`.
 */
int KVScopeGetProfilerTime(uint64_t *out);

/**
 * Records a span on the calling thread, between two times that `KVScopeGetProfilerTime` gave any
 * threads. It succeeds and records nothing if either time is 0, if recording has stopped since
 * `start`, or if `end` is before `start` or in the future.
 */
int KVScopeRecordSpan(const char *category, const char *name, uint64_t start, uint64_t end);

/**
 * Makes the store update its values with the optimizer `name`, such as `sgd` or `adam`, and
 * discards any earlier optimizer's state. With the name `none`, a round's sum replaces the value again.
 * Keys that have optimizers of their own keep them.
 *
 * The `n` settings have MXNet's names, such as `learning_rate`, `momentum`, `wd`, `rescale_grad`
 * and `clip_gradient`; docs/optimizers.md lists them all. The call waits for this worker's earlier
 * pushes. One worker may make it, or all of them: their copies count once.
 */
int KVScopeSetOptimizer(KVStoreHandle handle,
                        const char *name,
                        int n,
                        const char *const *keys,
                        const char *const *vals);

/**
 * Changes `n` of the optimizer's settings from the next round on, and keeps its state. Setting
 * `learning_rate` ends any schedule, and `lr_mult` or `wd_mult` set to `None` clears those multipliers.
 * It waits and counts as `KVScopeSetOptimizer` does. Stock
 * MXNet servers cannot do this.
 */
int KVScopeUpdateOptimizer(KVStoreHandle handle, int n, const char *const *keys, const char *const *vals);

/**
 * Gives each of `num` initialised keys an optimizer of its own, in place of the store's optimizer or
 * updater. Write an integer key in decimal. Each key then has its own state, counts and schedule.
 *
 * With a null `name`, or `none`, a round's sum replaces the value. With `default`, the keys go back to the
 * store's. The rest is as in `KVScopeSetOptimizer`. The job must have no stock MXNet nodes.
 *
 * The list may also name growing tables. They take `sgd`, `adagrad`, `groupadagrad`, `adam`, `adamw` or `ftrl`.
 */
int KVScopeSetKeyOptimizer(KVStoreHandle handle,
                           uint32_t num,
                           const char *const *store_keys,
                           const char *name,
                           int n,
                           const char *const *keys,
                           const char *const *vals);

/**
 * As `KVScopeUpdateOptimizer`, for the optimizers that `KVScopeSetKeyOptimizer` gave to these keys.
 */
int KVScopeUpdateKeyOptimizer(KVStoreHandle handle,
                              uint32_t num,
                              const char *const *store_keys,
                              int n,
                              const char *const *keys,
                              const char *const *vals);

/**
 * As `MXSetProcessProfilerConfig` with no store.
 */
int MXSetProfilerConfig(int num_params, const char *const *keys, const char *const *vals);

/**
 * Replaces all of the profiler's settings, and begins a new, empty trace file.
 *
 * The keys are `filename`, `profile_all`, `profile_symbolic`, `profile_imperative`,
 * `profile_memory`, `profile_api`, `continuous_dump`, `dump_period`, `aggregate_stats` and
 * `profile_process`; docs/profiler.md describes them. With `profile_process` set to `server`, the
 * settings go to the servers of `kvstoreHandle`, which may otherwise be null.
 *
 * With the further key `profile_servers` on, a worker's profiler takes every server's along when it
 * starts and stops. Each server writes `profile_ps_<rank>.json`. See `KVScopeCollectProfile`.
 */
int MXSetProcessProfilerConfig(int num_params,
                               const char *const *keys,
                               const char *const *vals,
                               KVStoreHandle kvstoreHandle);

/**
 * As `MXSetProcessProfilerState` for this process.
 */
int MXSetProfilerState(int state);

/**
 * Starts the profiler with `state` 1, or stops it with 0. When a stop returns, the file is
 * complete and holds the operations issued before it. `profile_process` is 0 for this process, or
 * 1 for the servers of `kvStoreHandle`.
 */
int MXSetProcessProfilerState(int state, int profile_process, KVStoreHandle kvStoreHandle);

/**
 * As `MXProcessProfilePause` for this process.
 */
int MXProfilePause(int paused);

/**
 * Pauses recording and flushes, or with `paused` 0 resumes. The other arguments are those of
 * `MXSetProcessProfilerState`.
 */
int MXProcessProfilePause(int paused, int profile_process, KVStoreHandle kvStoreHandle);

/**
 * As `MXDumpProcessProfile` for this process.
 */
int MXDumpProfile(int finished);

/**
 * Writes what has been recorded to the file, and unless `finished` is 0 also stops. The other
 * arguments are those of `MXSetProcessProfilerState`.
 */
int MXDumpProcessProfile(int finished, int profile_process, KVStoreHandle kvStoreHandle);

/**
 * As `MXAggregateProfileStatsPrintEx`, for a table in descending order of total time.
 */
int MXAggregateProfileStatsPrint(const char **out_str, int reset);

/**
 * Stores this process's statistics in `*out_str`, and unless `reset` is 0 clears them. The text is
 * empty unless `aggregate_stats` is on, and stays valid until this thread next gets some.
 *
 * `format` is 0 for a table or 1 for JSON. `sort_by` is 0 total, 1 average, 2 minimum, 3 maximum or
 * 4 count, in descending order unless `ascending` is set.
 */
int MXAggregateProfileStatsPrintEx(const char **out_str, int reset, int format, int sort_by, int ascending);

/**
 * Has every server's profiler carry out a command, and returns once all have, or with the error
 * of one that could not.
 *
 * `command` is 0 to configure, with `params` as `key:value,key:value`; or 1 for the state, 2 to
 * pause and 3 to dump, with `params` "0" or "1". Each server writes `rank<r>_<filename>` under its
 * `KVSCOPE_PROFILE_DIR`. Any worker may profile the servers. If several do, the capture belongs to
 * the lowest rank, and the others' commands only flush.
 */
int MXKVStoreSetServerProfilerCommand(KVStoreHandle handle, int command, const char *params);

/**
 * Configures the servers' profilers with the settings of `MXSetProcessProfilerConfig`. The values
 * may hold any text. See `MXKVStoreSetServerProfilerCommand`.
 */
int MXKVStoreSetServerProfilerConfig(KVStoreHandle handle,
                                     int num_params,
                                     const char *const *keys,
                                     const char *const *vals);

/**
 * Starts the servers' profilers with `state` 1, or stops and flushes them with 0. See
 * `MXKVStoreSetServerProfilerCommand`.
 */
int MXKVStoreSetServerProfilerState(KVStoreHandle handle, int state);

/**
 * Pauses and flushes the servers' profilers, or with `paused` 0 resumes them. See
 * `MXKVStoreSetServerProfilerCommand`.
 */
int MXKVStoreSetServerProfilerPause(KVStoreHandle handle, int paused);

/**
 * Flushes the servers' profilers, and unless `finished` is 0 also stops them. See
 * `MXKVStoreSetServerProfilerCommand`.
 */
int MXKVStoreSetServerProfilerDump(KVStoreHandle handle, int finished);

/**
 * As `MXAggregateProfileStatsPrintEx`, for the servers. The table form has each server's table
 * under its name, and the JSON form is an object with a member for each server.
 */
int KVScopeGetServerProfileStats(KVStoreHandle handle,
                                 const char **out_str,
                                 int reset,
                                 int format,
                                 int sort_by,
                                 int ascending);

/**
 * Fetches the latest capture of every node that has one, over the job's network, and writes them
 * to `path` as one timeline with aligned clocks. The captures may still be running. Stock MXNet
 * nodes are left out, as are workers that have left.
 */
int KVScopeCollectProfile(KVStoreHandle handle, const char *path);

/**
 * Creates a domain. Its name is the category of the tasks, frames, counters and markers in it.
 */
int MXProfileCreateDomain(const char *domain, ProfileHandle *out);

/**
 * Creates a task: a span that can be started and stopped any number of times.
 */
int MXProfileCreateTask(ProfileHandle domain, const char *task_name, ProfileHandle *out);

/**
 * Creates a frame. It behaves as a task does, with `,frame` after its category.
 */
int MXProfileCreateFrame(ProfileHandle domain, const char *frame_name, ProfileHandle *out);

/**
 * Creates an event. It behaves as a task does, in the category `event`.
 */
int MXProfileCreateEvent(const char *event_name, ProfileHandle *out);

/**
 * Creates a counter with the value 0.
 */
int MXProfileCreateCounter(ProfileHandle domain, const char *counter_name, ProfileHandle *out);

/**
 * Frees a profiler object. What it recorded stays, and a domain's objects outlive it.
 */
int MXProfileDestroyHandle(ProfileHandle frame_handle);

/**
 * Starts a task, frame or event. One object times one span at a time.
 */
int MXProfileDurationStart(ProfileHandle duration_handle);

/**
 * Stops a task, frame or event. Its span is recorded if the profiler ran the whole time.
 */
int MXProfileDurationStop(ProfileHandle duration_handle);

/**
 * Sets a counter. Counters are signed, so a value of 2^63 or more shows as negative.
 */
int MXProfileSetCounter(ProfileHandle counter_handle, uint64_t value);

/**
 * Adds `value`, which may be negative, to a counter. Threads may share a counter.
 */
int MXProfileAdjustCounter(ProfileHandle counter_handle, int64_t value);

/**
 * Records a moment. `scope` says how much of the timeline it is drawn across: `global`, `process`
 * or `thread`. `task` and `marker` mean `thread`.
 */
int MXProfileSetMarker(ProfileHandle domain, const char *instant_marker_name, const char *scope);

/**
 * Creates a row-sparse array that holds no rows yet. Fill it with `MXNDArraySyncCopyFromNDArray`.
 *
 * `storage_type` must be 1, and the one entry of `aux_type` 6 (int64). `aux_ndims` and `aux_shape`
 * have no effect. The other arguments are those of `MXNDArrayCreateEx`.
 */
int MXNDArrayCreateSparseEx(int storage_type,
                            const uint32_t *shape,
                            uint32_t ndim,
                            int dev_type,
                            int dev_id,
                            int delay_alloc,
                            int dtype,
                            uint32_t num_aux,
                            int *aux_type,
                            uint32_t *aux_ndims,
                            const uint32_t *aux_shape,
                            NDArrayHandle *out);

/**
 * As `MXNDArrayCreateSparseEx`, with 64-bit extents.
 */
int MXNDArrayCreateSparseEx64(int storage_type,
                              const int64_t *shape,
                              int ndim,
                              int dev_type,
                              int dev_id,
                              int delay_alloc,
                              int dtype,
                              uint32_t num_aux,
                              int *aux_type,
                              int *aux_ndims,
                              const int64_t *aux_shape,
                              NDArrayHandle *out);

/**
 * Waits, and copies the values of `handle_src` into a part of `handle_dst`. With `i` -1 they become
 * its values, which for a row-sparse array are the stored rows. With `i` 0 they become its row
 * ids, which must ascend without repeats by the time that it is used.
 */
int MXNDArraySyncCopyFromNDArray(NDArrayHandle handle_dst, NDArrayHandle handle_src, int i);

/**
 * Waits, and fails unless a row-sparse array's ids ascend, lie inside its shape and match its
 * stored rows. The check is always full.
 */
int MXNDArraySyncCheckFormat(NDArrayHandle handle, bool full_check);

/**
 * Stores 0 for a dense array, 1 for a row-sparse one and -1 for a placeholder.
 */
int MXNDArrayGetStorageType(NDArrayHandle handle, int *out_storage_type);

/**
 * Stores the type of a row-sparse array's row ids, 6 (int64), in `*out_type`. `i` must be 0.
 */
int MXNDArrayGetAuxType(NDArrayHandle handle, uint32_t i, int *out_type);

/**
 * As `MXNDArrayGetAuxType`, with a 64-bit `i`.
 */
int MXNDArrayGetAuxType64(NDArrayHandle handle, int64_t i, int *out_type);

/**
 * Waits, and creates a dense copy of a row-sparse array's row ids. `i` must be 0.
 */
int MXNDArrayGetAuxNDArray(NDArrayHandle handle, uint32_t i, NDArrayHandle *out);

/**
 * As `MXNDArrayGetAuxNDArray`, with a 64-bit `i`.
 */
int MXNDArrayGetAuxNDArray64(NDArrayHandle handle, int64_t i, NDArrayHandle *out);

/**
 * Waits, and creates a dense copy of the values: for a row-sparse array, of the rows it holds.
 */
int MXNDArrayGetDataNDArray(NDArrayHandle handle, NDArrayHandle *out);

/**
 * Stores in `*out_json` the job's recent step time, its split, the current findings and the whole run's history, as
 * the `performance` of `kvscope status --json`. The text stays valid until this thread's next call that returns text.
 *
 * It asks every worker and server, and no other worker needs to call it. It fails for a store that is not distributed,
 * and if no node keeps a summary.
 */
int KVScopeGetStats(KVStoreHandle handle,
                    const char **out_json);

/**
 * Creates a store of the given `type`, in any letter case.
 *
 * `local` and `device` live in this process and need no settings. `dist_sync`, `dist_device_sync`
 * and `dist_async` belong to the job that the `DMLC_*` variables describe. On a worker this call
 * then waits for every node to start. In a job with no stock MXNet nodes a worker may create more
 * of them, at once or in turn, each with its own keys; every worker must do so in the same order. On a
 * server or the scheduler it returns at once, and `MXKVStoreRunServer` joins the job. Any other type
 * is a backend: `teststore`, one from `KVScopeRegisterBackend`, or a plugin such as `mpi`.
 */
int MXKVStoreCreate(const char *type, KVStoreHandle *out);

/**
 * Finishes the store's operations and frees it. With its last distributed store, a worker waits for the
 * others to free theirs too. The handle is gone even if this reports a failure. A null handle is ignored.
 */
int MXKVStoreFree(KVStoreHandle handle);

/**
 * Stores the store's type, in lower case, in `*type`. The text lasts as long as the store.
 */
int MXKVStoreGetType(KVStoreHandle handle, const char **type);

/**
 * Stores this node's rank among those of its role, counted from 0, in `*ret`.
 */
int MXKVStoreGetRank(KVStoreHandle handle, int *ret);

/**
 * Stores the number of workers in `*ret`.
 */
int MXKVStoreGetGroupSize(KVStoreHandle handle, int *ret);

/**
 * Stores the address of the job's scheduler in `*out`, as the `HOST:PORT` that `kvscope status` takes. The
 * text lasts as long as the store. It is null unless this is a worker's distributed store.
 */
int KVScopeGetSchedulerAddress(KVStoreHandle handle, const char **out);

/**
 * Stores 1 in `*ret` if `DMLC_ROLE` is `worker` or is not set, and otherwise 0.
 */
int MXKVStoreIsWorkerNode(int *ret);

/**
 * Stores 1 in `*ret` if `DMLC_ROLE` is `server`, and otherwise 0.
 */
int MXKVStoreIsServerNode(int *ret);

/**
 * Stores 1 in `*ret` if `DMLC_ROLE` is `scheduler`, and otherwise 0.
 */
int MXKVStoreIsSchedulerNode(int *ret);

/**
 * Waits until every worker has called it. It does not wait for pushes and pulls.
 */
int MXKVStoreBarrier(KVStoreHandle handle);

/**
 * With 0, lets `MXKVStoreFree` return without waiting for the other workers.
 */
int MXKVStoreSetBarrierBeforeExit(KVStoreHandle handle, int barrier_before_exit);

/**
 * Sends a command to every server and waits for their replies.
 *
 * Ids 1 to 5 are the protocol's own. Any other goes to the servers' controller; without one, 0 is
 * read as an optimizer's pickle and the rest are ignored.
 */
int MXKVStoreSendCommmandToServers(KVStoreHandle handle, int cmd_id, const char *cmd_body);

/**
 * Stores in `*number` how many nodes this worker knows to be dead. `node_id` is one node's id, or a
 * sum of 1 (the scheduler), 2 (servers) and 4 (workers). `timeout_sec` has no effect.
 */
int MXKVStoreGetNumDeadNode(KVStoreHandle handle, int node_id, int *number, int timeout_sec);

/**
 * Compresses pushes of dense float32 values. The settings are `type`, which must be `2bit`, and
 * `threshold` (default 0.5). Every worker must call it, before it initialises any key.
 */
int MXKVStoreSetGradientCompression(KVStoreHandle handle,
                                    uint32_t num_params,
                                    const char **keys,
                                    const char **vals);

/**
 * Creates a table with a row of `width` floats for any 64-bit id. It starts empty, and a row is made at its id's first
 * use in training. Every worker makes the same call; none waits for the others. No key may have the same name.
 *
 * docs/tables.md explains the `n` settings: `init` (`normal`, `uniform` or `constant`) with `init.mean` and `init.std`,
 * `init.low` and `init.high`, or `init.value`; `seed`; `dtype` (`float32`, `float16` or `bfloat16`); `absent`
 * (`initial` or `zeros`); `admit_after` and `max_candidates`; `expire_after`; `max_rows`, `max_bytes` and `when_full`
 * (`evict` or `refuse`).
 *
 * Give the table an optimizer by naming it in `KVScopeSetKeyOptimizer`; the store's does not apply. The job must
 * have no stock MXNet nodes.
 */
int KVScopeCreateTable(KVStoreHandle handle,
                       const char *name,
                       uint32_t width,
                       int n,
                       const char *const *keys,
                       const char *const *vals);

/**
 * Sends the gradients that `KVScopeLookupBackward` has gathered for `num` tables, and forgets them. The servers
 * apply their average over the workers to the rows that they touch.
 *
 * In a synchronous store every worker steps every table, with or without gradients, and its later lookups see the
 * result. The call waits only for these tables' previous step, and keeps the gradients if it fails. If the step fails later, the next call that waits for one of
 * them says so, and does nothing else. Some servers may have applied it.
 */
int KVScopeStepTables(KVStoreHandle handle,
                      uint32_t num,
                      const char *const *names);

/**
 * Says that this worker has run out of data. The others' steps of these tables go on without it, and still divide by
 * the number of all workers, until each has made this call too. It returns at once. This worker's next use of one
 * of the tables waits for that moment.
 */
int KVScopeJoinTables(KVStoreHandle handle,
                      uint32_t num,
                      const char *const *names);

/**
 * Stores in `out[i]` the Euclidean norm of the gradient that this worker has gathered for table `i` since its last
 * step, or 0 if there is none. It is not finite if any element is not.
 */
int KVScopeGetTableGradientNorms(KVStoreHandle handle,
                                 uint32_t num,
                                 const char *const *names,
                                 double *out);

/**
 * Multiplies the gradients that this worker has gathered for `num` tables by a finite `factor`, as clipping and loss
 * scaling need. A factor of 0 discards them, whatever they hold.
 */
int KVScopeScaleTableGradients(KVStoreHandle handle,
                               uint32_t num,
                               const char *const *names,
                               float factor);

/**
 * Waits for this worker's steps of a table, and fills in `*out`.
 */
int KVScopeGetTableStats(KVStoreHandle handle, const char *name, struct KVScopeTableStats *out);

/**
 * Waits for this worker's steps of a table, and stores in `*count` how many ids have rows. The first `capacity` of
 * them go to `ids`, ascending as signed integers. A lookup for evaluation reads their rows.
 */
int KVScopeGetTableIds(KVStoreHandle handle,
                       const char *name,
                       uint64_t *ids,
                       size_t capacity,
                       size_t *count);

/**
 * Waits for this worker's steps of a table, and sets the rows of `values->rows` ids, with fresh optimizer state.
 * Missing rows are made without admission, and count against a cap as any do. One worker makes the call, or all make the same between two steps.
 */
int KVScopeSetTableRows(KVStoreHandle handle,
                        const char *name,
                        const uint64_t *ids,
                        const struct KVScopeMatrix *values);

/**
 * Waits for this worker's steps of a table, and drops the rows of those of `num` ids that have one.
 */
int KVScopeRemoveTableRows(KVStoreHandle handle, const char *name, const uint64_t *ids, size_t num);

/**
 * Writes `num` tables, or all if `names` is null, to a plain safetensors file on this machine. Each has the tensors
 * `NAME.ids`, in ascending int64, and `NAME.weight`, with their rows in the table's type. The file replaces any
 * earlier one only once it is whole. One worker makes the call, and needs 8 bytes of memory for each row.
 */
int KVScopeExportTables(KVStoreHandle handle,
                        const char *path,
                        uint32_t num,
                        const char *const *names);

/**
 * Gives `num` new keys their first values, and with them their shapes and types. A store has
 * integer keys or string keys, never both. In a distributed job every worker must call it, the
 * values are rank 0's, and it returns once all workers have called.
 */
int MXKVStoreInit(KVStoreHandle handle, uint32_t num, const int *keys, NDArrayHandle *vals);

/**
 * As `MXKVStoreInit`, with string keys.
 */
int MXKVStoreInitEx(KVStoreHandle handle, uint32_t num, const char **keys, NDArrayHandle *vals);

/**
 * Starts to push `num` values. Those with the same key are summed. A synchronous store updates a
 * key when every worker has pushed it; with no optimizer or updater, their sum replaces it.
 *
 * A distributed store returns at once, and reads the arrays later. Operations on one key or one
 * array happen in the order of their calls; among the rest, a higher `priority` goes first. If
 * the push then fails, the key's next pull reports that, or else `MXNDArrayWaitAll`.
 */
int MXKVStorePush(KVStoreHandle handle, uint32_t num, const int *keys, NDArrayHandle *vals, int priority);

/**
 * As `MXKVStorePush`, with string keys.
 */
int MXKVStorePushEx(KVStoreHandle handle, uint32_t num, const char **keys, NDArrayHandle *vals, int priority);

/**
 * Starts to pull `num` keys into the arrays in `vals`. Row-sparse arrays are skipped. If the pull
 * fails later, the array's next wait or copy reports that.
 */
int MXKVStorePull(KVStoreHandle handle, uint32_t num, const int *keys, NDArrayHandle *vals, int priority);

/**
 * As `MXKVStorePull`, with string keys.
 */
int MXKVStorePullEx(KVStoreHandle handle, uint32_t num, const char **keys, NDArrayHandle *vals, int priority);

/**
 * As `MXKVStorePull`. If `ignore_sparse` is false, a row-sparse array gets every row that is not
 * all zero.
 */
int MXKVStorePullWithSparse(KVStoreHandle handle,
                            uint32_t num,
                            const int *keys,
                            NDArrayHandle *vals,
                            int priority,
                            bool ignore_sparse);

/**
 * As `MXKVStorePullWithSparse`, with string keys.
 */
int MXKVStorePullWithSparseEx(KVStoreHandle handle,
                              uint32_t num,
                              const char **keys,
                              NDArrayHandle *vals,
                              int priority,
                              bool ignore_sparse);

/**
 * Starts to pull some rows of row-sparse keys into the row-sparse arrays in `vals`. Each array in
 * `row_ids` lists the rows for one of them, in any order and with any repeats.
 */
int MXKVStorePullRowSparse(KVStoreHandle handle,
                           uint32_t num,
                           const int *keys,
                           NDArrayHandle *vals,
                           const NDArrayHandle *row_ids,
                           int priority);

/**
 * As `MXKVStorePullRowSparse`, with string keys.
 */
int MXKVStorePullRowSparseEx(KVStoreHandle handle,
                             uint32_t num,
                             const char **keys,
                             NDArrayHandle *vals,
                             const NDArrayHandle *row_ids,
                             int priority);

/**
 * Starts to push `vals` and then to pull the updated values into `outs`, in one round trip. The
 * two lists must name the same keys. An output may be its own input; any other input is only read.
 */
int MXKVStorePushPull(KVStoreHandle handle,
                      uint32_t vnum,
                      const int *vkeys,
                      uint32_t onum,
                      const int *okeys,
                      NDArrayHandle *vals,
                      NDArrayHandle *outs,
                      int priority);

/**
 * As `MXKVStorePushPull`, with string keys.
 */
int MXKVStorePushPullEx(KVStoreHandle handle,
                        uint32_t vnum,
                        const char **vkeys,
                        uint32_t onum,
                        const char **okeys,
                        NDArrayHandle *vals,
                        NDArrayHandle *outs,
                        int priority);

/**
 * Initialises the keys with `vals`, as `MXKVStoreInit` does, and starts to pull them into `outs`.
 */
int MXKVStoreBroadcast(KVStoreHandle handle,
                       uint32_t vnum,
                       const int *vkeys,
                       uint32_t onum,
                       const int *okeys,
                       NDArrayHandle *vals,
                       NDArrayHandle *outs,
                       int priority);

/**
 * As `MXKVStoreBroadcast`, with string keys.
 */
int MXKVStoreBroadcastEx(KVStoreHandle handle,
                         uint32_t vnum,
                         const char **vkeys,
                         uint32_t onum,
                         const char **okeys,
                         NDArrayHandle *vals,
                         NDArrayHandle *outs,
                         int priority);

/**
 * Another name for `MXKVStorePushPull`.
 */
int KVScopeAllreduce(KVStoreHandle handle,
                     uint32_t vnum,
                     const int *vkeys,
                     uint32_t onum,
                     const int *okeys,
                     NDArrayHandle *vals,
                     NDArrayHandle *outs,
                     int priority);

/**
 * Another name for `MXKVStorePushPullEx`.
 */
int KVScopeAllreduceEx(KVStoreHandle handle,
                       uint32_t vnum,
                       const char **vkeys,
                       uint32_t onum,
                       const char **okeys,
                       NDArrayHandle *vals,
                       NDArrayHandle *outs,
                       int priority);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* KVSCOPE_C_API_H */
