/* 2-bit compression. It must be set first, so this suite needs a store of its own. */
#include "store.h"

static int compress(const char *type, const char *threshold) {
  return MXKVStoreSetGradientCompression(store(), 2, TEXTS("type", "threshold"), TEXTS(type, threshold));
}

TEST(bad_settings_are_named) {
  FAILS(compress("3bit", "1"), "3bit");
  FAILS(compress("2bit", "-1"), "threshold", "-1");
  FAILS(MXKVStoreSetGradientCompression(store(), 1, TEXTS("level"), TEXTS("9")), "type");
  FAILS(MXKVStoreSetGradientCompression(store(), 0, NULL, NULL), "type");
}

TEST(what_is_rounded_away_is_sent_later) {
  OK(compress("2bit", "2"));
  NDArrayHandle gradient = VECTOR(0.75, -1, 2, 5, 0);
  int key = key_with(gradient);
  HOLDS(pulled(key, LIST(5)), 0.75, -1, 2, 5, 0);
  const List rounds[] = {LIST(0, 0, 2, 2, 0), LIST(0, -2, 2, 2, 0), LIST(2, 0, 2, 2, 0)};
  for (size_t i = 0; i < COUNT(rounds); i++) {
    OK(push(ONE(key, gradient), 0));
    SAME(values_of(pulled(key, LIST(5))), scaled(rounds[i], workers()));
  }
  HOLDS(gradient, 0.75, -1, 2, 5, 0);

  NDArrayHandle big = filled(F32, LIST(1000003), -3), exact = filled(F64, LIST(3), 0.75);
  int big_key = key_with(big), exact_key = key_with(exact);
  OK(push_pull(ENTRIES({big_key, big}, {exact_key, exact}), ENTRIES({big_key, big}, {exact_key, exact})));
  HOLDS_ONLY(big, -2 * workers());
  HOLDS_ONLY(exact, 0.75 * workers());
}
