// A C++17 wrapper for kvscope's C API: handles that free themselves, scoped spans, and exceptions.
// Each class gives its handle, so the rest of the C API stays in reach.
#ifndef KVSCOPE_KVSCOPE_HPP
#define KVSCOPE_KVSCOPE_HPP

#include <kvscope/c_api.h>

#include <cstdint>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace kvscope {

/// A call of the C API failed. `what()` names the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
  Error(const char *message, int kind) : std::runtime_error(message), kind_(kind) {}

  /// One of `KVSCOPE_ERROR_...`.
  int kind() const noexcept { return kind_; }

 private:
  int kind_ = KVSCOPE_ERROR_REFUSED;
};

/// Throws unless a C function returned 0.
inline void check(int status) {
  if (status != 0) throw Error(MXGetLastError(), KVScopeGetLastErrorKind());
}

using Shape = std::vector<std::int64_t>;
using Settings = std::map<std::string, std::string>;

namespace detail {

template <int (*Free)(void *)>
struct Freer {
  void operator()(void *handle) const noexcept { Free(handle); }
};

template <int (*Free)(void *)>
using Handle = std::unique_ptr<void, Freer<Free>>;

/// Calls a function whose last argument receives a `T`.
template <class T, class Function, class... Arguments>
T fetch(Function function, Arguments... arguments) {
  T result{};
  check(function(arguments..., &result));
  return result;
}

/// Calls a function whose last arguments are a count, keys and values.
template <class Function, class... Arguments>
void with_settings(const Settings &settings, Function function, Arguments... arguments) {
  std::vector<const char *> keys, values;
  for (const auto &[key, value] : settings) {
    keys.push_back(key.c_str());
    values.push_back(value.c_str());
  }
  check(function(arguments..., static_cast<int>(keys.size()), keys.data(), values.data()));
}

template <class T> inline constexpr int dtype = -1;
template <> inline constexpr int dtype<float> = 0;
template <> inline constexpr int dtype<double> = 1;
template <> inline constexpr int dtype<std::uint8_t> = 3;
template <> inline constexpr int dtype<std::int32_t> = 4;
template <> inline constexpr int dtype<std::int8_t> = 5;
template <> inline constexpr int dtype<std::int64_t> = 6;

}  // namespace detail

/// A dense array.
template <class T = float>
class Array {
  static_assert(detail::dtype<T> >= 0, "kvscope has no such element type");

 public:
  /// An array of zeros.
  explicit Array(const Shape &shape)
      : handle_(detail::fetch<NDArrayHandle>(MXNDArrayCreateEx64, shape.data(), static_cast<int>(shape.size()), 1,
                                             0, 0, detail::dtype<T>)) {
    for (std::int64_t extent : shape) size_ *= static_cast<std::size_t>(extent);
  }

  Array(const Shape &shape, const std::vector<T> &values) : Array(shape) { assign(values); }

  NDArrayHandle handle() const noexcept { return handle_.get(); }
  /// The number of elements.
  std::size_t size() const noexcept { return size_; }

  /// Waits for the operations that use the array, and fills it.
  void assign(const std::vector<T> &values) { check(MXNDArraySyncCopyFromCPU(handle(), values.data(), values.size())); }

  /// Waits for the operations that write the array, and copies it. Throws if one of them failed.
  std::vector<T> values() const {
    std::vector<T> copy(size_);
    check(MXNDArraySyncCopyToCPU(handle(), copy.data(), size_));
    return copy;
  }

  /// Waits for the operations that use the array. The elements are then yours until a store gets it again.
  T *data() {
    check(MXNDArrayWaitToWrite(handle()));
    return static_cast<T *>(detail::fetch<void *>(MXNDArrayGetData, handle()));
  }

 private:
  detail::Handle<MXNDArrayFree> handle_;
  std::size_t size_ = 1;
};

/// A store with string keys. Transfers may finish after they return; reading an array waits for them.
class Store {
 public:
  explicit Store(const std::string &type) : handle_(detail::fetch<KVStoreHandle>(MXKVStoreCreate, type.c_str())) {}

  KVStoreHandle handle() const noexcept { return handle_.get(); }
  std::string type() const { return detail::fetch<const char *>(MXKVStoreGetType, handle()); }
  int rank() const { return detail::fetch<int>(MXKVStoreGetRank, handle()); }
  int workers() const { return detail::fetch<int>(MXKVStoreGetGroupSize, handle()); }
  bool is_capable(const std::string &capability) const {
    return detail::fetch<int>(KVScopeIsCapable, handle(), capability.c_str()) != 0;
  }

  template <class T>
  void broadcast(const std::string &key, const Array<T> &value, Array<T> &out, int priority = 0) {
    exchange(MXKVStoreBroadcastEx, key.c_str(), value.handle(), out.handle(), priority);
  }
  template <class T>
  void pushpull(const std::string &key, const Array<T> &value, Array<T> &out, int priority = 0) {
    exchange(MXKVStorePushPullEx, key.c_str(), value.handle(), out.handle(), priority);
  }
  template <class T>
  void allreduce(const std::string &key, const Array<T> &value, Array<T> &out, int priority = 0) {
    pushpull(key, value, out, priority);
  }
  template <class T>
  void push(const std::string &key, const Array<T> &value, int priority = 0) {
    move(MXKVStorePushEx, key.c_str(), value.handle(), priority);
  }
  template <class T>
  void pull(const std::string &key, Array<T> &out, int priority = 0) {
    move(MXKVStorePullEx, key.c_str(), out.handle(), priority);
  }

  void barrier() { check(MXKVStoreBarrier(handle())); }
  void set_optimizer(const std::string &name, const Settings &settings = {}) {
    detail::with_settings(settings, KVScopeSetOptimizer, handle(), name.c_str());
  }
  void update_optimizer(const Settings &changes) { detail::with_settings(changes, KVScopeUpdateOptimizer, handle()); }
  /// Gives one key an optimizer of its own. The name may also be `none` or `default`.
  void set_key_optimizer(const std::string &key, const std::string &name, const Settings &settings = {}) {
    const char *keys[] = {key.c_str()};
    detail::with_settings(settings, KVScopeSetKeyOptimizer, handle(), 1u, keys, name.c_str());
  }
  void update_key_optimizer(const std::string &key, const Settings &changes) {
    const char *keys[] = {key.c_str()};
    detail::with_settings(changes, KVScopeUpdateKeyOptimizer, handle(), 1u, keys);
  }
  void save(const std::string &path) { check(KVScopeSaveCheckpoint(handle(), path.c_str())); }
  void load(const std::string &path) { check(KVScopeLoadCheckpoint(handle(), path.c_str())); }
  void collect_profile(const std::string &path) { check(KVScopeCollectProfile(handle(), path.c_str())); }

  /// Leaves the job, as the destructor does, but throws if that or an earlier operation failed.
  void close() { check(MXKVStoreFree(handle_.release())); }

 private:
  template <class Function>
  void exchange(Function function, const char *key, NDArrayHandle value, NDArrayHandle out, int priority) {
    check(function(handle(), 1, &key, 1, &key, &value, &out, priority));
  }
  template <class Function>
  void move(Function function, const char *key, NDArrayHandle array, int priority) {
    check(function(handle(), 1, &key, &array, priority));
  }

  detail::Handle<MXKVStoreFree> handle_;
};

/// Runs this process's profiler for as long as it lives.
class Capture {
 public:
  explicit Capture(const Settings &settings) {
    detail::with_settings(settings, MXSetProfilerConfig);
    check(MXSetProfilerState(1));
  }
  Capture(const Capture &) = delete;
  Capture &operator=(const Capture &) = delete;
  ~Capture() {
    if (running_) MXSetProfilerState(0);
  }

  /// Stops early, and throws if the trace could not be written.
  void stop() {
    running_ = false;
    check(MXSetProfilerState(0));
  }

 private:
  bool running_ = true;
};

/// Ends a training step, and this thread's phase.
inline void mark_step() { check(KVScopeMarkStep()); }

/// Ends this thread's phase, and begins one with this name. With no name it only ends it.
inline void mark_phase(const char *name = nullptr) { check(KVScopeMarkPhase(name)); }

/// A name for spans. Make it once, and use it on one thread at a time.
class Task {
 public:
  explicit Task(const std::string &name, const std::string &domain = "trainer") {
    detail::Handle<MXProfileDestroyHandle> owner(detail::fetch<ProfileHandle>(MXProfileCreateDomain, domain.c_str()));
    handle_.reset(detail::fetch<ProfileHandle>(MXProfileCreateTask, owner.get(), name.c_str()));
  }

  ProfileHandle handle() const noexcept { return handle_.get(); }

 private:
  detail::Handle<MXProfileDestroyHandle> handle_;
};

/// Times its own scope under a task's name. The task must outlive it.
class Span {
 public:
  explicit Span(const Task &task) : task_(task.handle()) { check(MXProfileDurationStart(task_)); }
  explicit Span(Task &&) = delete;
  Span(const Span &) = delete;
  Span &operator=(const Span &) = delete;
  ~Span() { MXProfileDurationStop(task_); }

 private:
  ProfileHandle task_;
};

}  // namespace kvscope

#endif
