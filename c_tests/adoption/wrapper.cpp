// The C++ wrapper: ownership, exceptions and scoped spans.
#include <fstream>
#include <iostream>
#include <kvscope/kvscope.hpp>
#include <sstream>

#define CHECK(condition) ((condition) ? void() : throw std::logic_error(#condition))

namespace {

template <class Action>
std::string refusal(Action action) {
  try {
    action();
  } catch (const kvscope::Error &error) {
    return error.what();
  }
  return "";
}

bool holds(const std::string &text, const char *part) { return text.find(part) != std::string::npos; }

void handles_move_and_are_freed() {
  NDArrayHandle handle;
  {
    kvscope::Array<std::int64_t> first({2}, {4, 5});
    kvscope::Array<std::int64_t> second = std::move(first);
    handle = second.handle();
    second.data()[1] = 6;
    CHECK((second.values() == std::vector<std::int64_t>{4, 6}));
  }
  CHECK(MXNDArrayWaitToRead(handle) == -1 && holds(MXGetLastError(), "freed"));
}

void failures_throw() {
  kvscope::Store store("local");
  kvscope::Array array({3});
  CHECK(holds(refusal([] { kvscope::Store("nothing"); }), "unknown store type"));
  CHECK(holds(refusal([] { kvscope::Array({-1}); }), "negative"));
  CHECK(holds(refusal([&] { array.assign({1}); }), "3 elements"));
  CHECK(holds(refusal([&] { store.pull("absent", array); }), "absent"));
  CHECK(holds(refusal([&] { store.collect_profile("all.json"); }), "local"));
  int kind = 0;
  try {
    kvscope::Array<double> huge({std::int64_t{1} << 50});
  } catch (const kvscope::Error &error) {
    kind = error.kind();
  }
  CHECK(kind == KVSCOPE_ERROR_EXHAUSTED);
}

void a_store_trains_and_resumes() {
  kvscope::Store store("LOCAL");
  kvscope::Array<double> weights({1}, {8}), gradient({1}, {2});
  CHECK(store.type() == "local");
  store.set_optimizer("sgd", {{"learning_rate", "1"}});
  store.broadcast("w", weights, weights);
  store.save("before.safetensors");
  store.update_optimizer({{"learning_rate", "3"}});
  store.allreduce("w", gradient, weights);
  CHECK(weights.values()[0] == 2);
  store.load("before.safetensors");
  store.push("w", gradient);
  store.barrier();
  store.pull("w", weights);
  CHECK(weights.values()[0] == 6);
  store.set_key_optimizer("w", "sgd", {{"learning_rate", "1"}});
  store.update_key_optimizer("w", {{"learning_rate", "2"}});
  store.allreduce("w", gradient, weights);
  CHECK(weights.values()[0] == 2);
}

void a_span_ends_with_its_scope_even_by_an_exception() {
  kvscope::Task inside("inside"), outside("outside");
  {
    kvscope::Capture capture(kvscope::Settings{{"filename", "trace.json"}});
    kvscope::mark_step();
    kvscope::mark_phase("forward");
    kvscope::mark_phase();
    kvscope::mark_step();
    refusal([&] {
      kvscope::Span span(inside);
      throw kvscope::Error("leaving early");
    });
  }
  { kvscope::Span span(outside); }
  kvscope::check(MXDumpProfile(1));
  std::stringstream trace;
  trace << std::ifstream("trace.json").rdbuf();
  CHECK(holds(trace.str(), "\"inside\"") && !holds(trace.str(), "\"outside\""));
  CHECK(holds(trace.str(), "\"step 1\"") && holds(trace.str(), "\"forward\""));
}

}  // namespace

int main() {
  handles_move_and_are_freed();
  failures_throw();
  a_store_trains_and_resumes();
  a_span_ends_with_its_scope_even_by_an_exception();
}
