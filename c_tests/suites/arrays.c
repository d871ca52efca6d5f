/* Dense arrays. */
#include "array.h"

TEST(every_type_starts_as_zeros_and_keeps_its_values) {
  const int dtypes[] = {F32, F64, F16, U8, I32, I8, I64, BOOL, BF16};
  for (size_t i = 0; i < COUNT(dtypes); i++) {
    NDArrayHandle array = zeros(dtypes[i], LIST(2, 3));
    int dtype, storage;
    OK(MXNDArrayGetDType(array, &dtype));
    OK(MXNDArrayGetStorageType(array, &storage));
    EQUAL(dtype, dtypes[i]);
    EQUAL(storage, 0);
    HOLDS_ONLY(array, 0);
    set_values(array, LIST(1, 0, 1, 1, 0, 1));
    HOLDS(array, 1, 0, 1, 1, 0, 1);
  }
}

TEST(reused_memory_starts_as_zeros) {
  for (int i = 0; i < 3; i++) {
    NDArrayHandle array = zeros(F32, LIST(20000)), copy;
    HOLDS_ONLY(array, 0);
    memset(data_of(array), 0x55, 20000 * sizeof(float));
    OK(MXNDArrayGetDataNDArray(array, &copy));
    keep(copy);
    free_arrays();
  }
}

TEST(the_three_shape_queries_agree) {
  NDArrayHandle array;
  OK(MXNDArrayCreateEx64((int64_t[]){4, 1, 7}, 3, CPU, 0, 1, F64, &array));
  SAME(shape_of(keep(array)), LIST(4, 1, 7));
  uint32_t count;
  const uint32_t *narrow;
  OK(MXNDArrayGetShape(array, &count, &narrow));
  CHECK(count == 3 && narrow[0] == 4 && narrow[1] == 1 && narrow[2] == 7);
  int ndim;
  const int64_t *wide;
  OK(MXNDArrayGetShapeEx64(array, &ndim, &wide));
  CHECK(ndim == 3 && wide[0] == 4 && wide[1] == 1 && wide[2] == 7);
}

TEST(an_extent_beyond_32_bits_needs_the_wide_query) {
  NDArrayHandle array;
  OK(MXNDArrayCreateEx64((int64_t[]){INT64_C(1) << 33, 0}, 2, CPU, 0, 1, U8, &array));
  int ndim;
  const int64_t *wide;
  FAILS(MXNDArrayGetShapeEx(keep(array), &ndim, &(const int *){0}), "MXNDArrayGetShapeEx64");
  OK(MXNDArrayGetShapeEx64(array, &ndim, &wide));
  EQUAL(wide[0], 0x1p33);
}

TEST(a_scalar_has_one_element_and_an_empty_array_none) {
  HOLDS(array_of(F32, NOTHING, LIST(7)), 7);
  NDArrayHandle empty = zeros(F32, LIST(3, 0));
  OK(MXNDArraySyncCopyFromCPU(empty, NULL, 0));
  SAME(values_of(empty), NOTHING);
}

TEST(the_context_is_remembered) {
  for (int kind = 1; kind <= 5; kind += 2) {
    NDArrayHandle array;
    int type, id;
    OK(MXNDArrayCreate((uint32_t[]){2}, 1, kind, 4, 0, &array));
    OK(MXNDArrayGetContext(keep(array), &type, &id));
    CHECK(type == kind && id == 4);
  }
}

TEST(the_data_pointer_is_the_array_and_never_moves) {
  NDArrayHandle array = VECTOR(1, 2, 3);
  float *data = data_of(array);
  OK(MXNDArrayWaitToWrite(array));
  data[1] = 20;
  HOLDS(array, 1, 20, 3);
  OK(MXNDArraySyncCopyFromNDArray(array, VECTOR(4, 5, 6), -1));
  OK(MXNDArrayWaitToRead(array));
  CHECK(data_of(array) == data && data[2] == 6);
}

TEST(a_placeholder_can_be_described_but_not_used) {
  NDArrayHandle none;
  int dtype, storage;
  OK(MXNDArrayCreateNone(&none));
  OK(MXNDArrayGetDType(keep(none), &dtype));
  OK(MXNDArrayGetStorageType(none, &storage));
  CHECK(dtype == -1 && storage == -1 && !data_of(none));
  SAME(shape_of(none), NOTHING);
  FAILS(MXNDArraySyncCopyToCPU(none, &dtype, 1), "MXNDArrayCreateNone");
}

TEST(a_bad_description_is_refused) {
  NDArrayHandle out = NULL;
  const uint32_t shape[] = {2, 2};
  FAILS(MXNDArrayCreate(shape, 2, GPU, 99, 0, &out), "GPU 99");
  FAILS(MXNDArrayCreate(shape, 2, 9, 0, 0, &out), "dev_type 9");
  FAILS(MXNDArrayCreate(shape, 2, CPU, -1, 0, &out), "device id");
  FAILS(MXNDArrayCreateEx(shape, 2, CPU, 0, 0, 99, &out), "dtype 99");
  FAILS(MXNDArrayCreateEx64((int64_t[]){2, -3}, 2, CPU, 0, 0, F32, &out), "negative");
  FAILS(MXNDArrayCreateEx64((int64_t[]){2}, -1, CPU, 0, 0, F32, &out), "shape", "-1");
  FAILS(MXNDArrayCreateEx64((int64_t[]){INT64_MAX, 4}, 2, CPU, 0, 0, F32, &out), "too large");
  FAILS(MXNDArrayCreateEx64((int64_t[]){INT64_C(1) << 50}, 1, CPU, 0, 0, F32, &out), "bytes");
  CHECK(!out);
}

TEST(a_copy_of_the_wrong_size_or_type_changes_nothing) {
  NDArrayHandle array = VECTOR(1, 2, 3);
  float data[4] = {0};
  FAILS(MXNDArraySyncCopyFromCPU(array, data, 4), "size is 4", "3 elements");
  FAILS(MXNDArraySyncCopyToCPU(array, data, 2), "size is 2", "3 elements");
  FAILS(MXNDArraySyncCopyFromNDArray(array, VECTOR(1, 2), -1), "(2)", "(3)");
  FAILS(MXNDArraySyncCopyFromNDArray(array, IDS(7, 8, 9), -1), "int64", "float32");
  HOLDS(array, 1, 2, 3);
  EQUAL(data[0], 0);
}
