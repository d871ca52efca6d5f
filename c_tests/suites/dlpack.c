/* DLPack in both directions, without a copy. */
#include "dlpack.h"
#include "store.h"

/* Memory to lend, which counts how often it is given back. */
typedef struct {
  float values[8];
  int64_t shape[2];
  int returns;
} Loan;

static void take_back(Tensor *tensor) { ((Loan *)tensor->context)->returns++; }

static Tensor lend(Loan *loan) {
  *loan = (Loan){{0, 1, 2, 3, 4, 5, 6, 7}, {2, 3}, 0};
  return (Tensor){loan->values, CPU, 0, 2, 2, 32, 1, loan->shape, NULL, 0, loan, take_back};
}

TEST(an_exported_tensor_shares_memory_and_keeps_it_alive) {
  NDArrayHandle array = array_of(F64, LIST(3, 2), LIST(1, 2, 3, 4, 5, 6)), slice;
  DLManagedTensorHandle handle;
  OK(MXNDArraySlice(array, 1, 3, &slice));
  OK(MXNDArrayToDLPack(keep(slice), &handle));
  Tensor *tensor = handle;
  double *values = (double *)((char *)tensor->data + tensor->byte_offset);
  CHECK(values == data_of(slice) && tensor->device_type == CPU);
  CHECK(tensor->ndim == 2 && tensor->shape[0] == 2 && tensor->shape[1] == 2);
  CHECK(tensor->code == 2 && tensor->bits == 64 && tensor->lanes == 1);
  values[0] = 30;
  HOLDS(array, 1, 2, 30, 4, 5, 6);
  free_arrays();
  EQUAL(values[3], 6);
  OK(MXNDArrayCallDLPackDeleter(tensor));
}

TEST(an_imported_tensor_is_given_back_once_after_its_last_view) {
  Loan loan;
  Tensor tensor = lend(&loan);
  tensor.byte_offset = 2 * sizeof(float);
  tensor.strides = (int64_t[]){3, 1};
  NDArrayHandle array, row;
  OK(MXNDArrayFromDLPack(&tensor, &array));
  CHECK(data_of(array) == &loan.values[2]);
  OK(MXNDArrayAt(array, 1, &row));
  OK(MXNDArrayFree(array));
  EQUAL(loan.returns, 0);
  HOLDS(row, 5, 6, 7);
  OK(MXNDArrayFree(row));
  EQUAL(loan.returns, 1);
}

TEST(a_transient_struct_may_go_at_once) {
  Loan loan;
  Tensor *tensor = malloc(sizeof *tensor);
  *tensor = lend(&loan);
  NDArrayHandle array;
  OK(MXNDArrayFromDLPackEx(tensor, true, &array));
  free(tensor);
  HOLDS(array, 0, 1, 2, 3, 4, 5);
  OK(MXNDArrayFree(array));
  EQUAL(loan.returns, 1);
}

TEST(every_type_survives_a_round_trip) {
  for (int dtype = F32; dtype <= BF16; dtype = dtype == BOOL ? BF16 : dtype + 1) {
    NDArrayHandle array = array_of(dtype, LIST(3), LIST(1, 0, 1)), twin;
    DLManagedTensorHandle tensor;
    int twin_dtype;
    OK(MXNDArrayToDLPack(array, &tensor));
    OK(MXNDArrayFromDLPack(tensor, &twin));
    OK(MXNDArrayGetDType(keep(twin), &twin_dtype));
    CHECK(twin_dtype == dtype && data_of(twin) == data_of(array));
  }
}

TEST(a_store_reads_and_writes_borrowed_memory) {
  static Loan loan;
  static Tensor tensor;
  tensor = lend(&loan);
  NDArrayHandle array;
  OK(MXNDArrayFromDLPack(&tensor, &array));
  int key = key_with(keep(array));
  OK(push_pull(ENTRIES({key, array}, {key, array}), ONE(key, array)));
  OK(MXNDArrayWaitToRead(array));
  EQUAL(loan.values[5], 10 * workers());
  EQUAL(loan.values[6], 6);
}

TEST(a_refused_tensor_stays_with_its_owner) {
  Loan loan;
  NDArrayHandle array;
  Tensor good = lend(&loan), bad;
  bad = good, bad.device_type = 4;
  FAILS(MXNDArrayFromDLPack(&bad, &array), "device type 4");
  bad = good, bad.device_type = GPU, bad.device_id = 99;
  FAILS(MXNDArrayFromDLPack(&bad, &array), "GPU 99");
  bad = good, bad.strides = (int64_t[]){1, 2};
  FAILS(MXNDArrayFromDLPack(&bad, &array), "not contiguous");
  bad = good, bad.lanes = 4;
  FAILS(MXNDArrayFromDLPack(&bad, &array), "4 lanes");
  bad = good, bad.byte_offset = 1;
  FAILS(MXNDArrayFromDLPack(&bad, &array), "not aligned");
  bad = good, bad.data = NULL;
  FAILS(MXNDArrayFromDLPack(&bad, &array), "data", "null");
  bad = good, bad.shape = NULL;
  FAILS(MXNDArrayFromDLPack(&bad, &array), "shape", "null");
  FAILS(MXNDArrayFromDLPack(&good, NULL), "out_handle", "null");
  EQUAL(loan.returns, 0);
  FAILS(MXNDArrayToDLPack(empty_table(LIST(2, 2)), &(DLManagedTensorHandle){0}), "row-sparse");
}
