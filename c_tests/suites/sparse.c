/* Building and reading row-sparse arrays. */
#include "array.h"

TEST(a_new_table_holds_no_rows) {
  NDArrayHandle table = empty_table(LIST(5, 2));
  int storage, id_type;
  OK(MXNDArrayGetStorageType(table, &storage));
  OK(MXNDArrayGetAuxType(table, 0, &id_type));
  CHECK(storage == 1 && id_type == I64);
  SAME(shape_of(table), LIST(5, 2));
  SAME(row_ids_of(table), NOTHING);
  SAME(rows_of(table), NOTHING);
  OK(MXNDArraySyncCheckFormat(table, true));
}

TEST(the_parts_may_come_in_either_order_and_are_copied) {
  NDArrayHandle table = empty_table(LIST(5, 2)), rows = array_of(F32, LIST(2, 2), LIST(1, 2, 3, 4));
  OK(MXNDArraySyncCopyFromNDArray(table, IDS(1, 4), 0));
  OK(MXNDArraySyncCopyFromNDArray(table, rows, -1));
  set_values(rows, LIST(0, 0, 0, 0));
  OK(MXNDArraySyncCheckFormat(table, true));
  SAME(row_ids_of(table), LIST(1, 4));
  SAME(rows_of(table), LIST(1, 2, 3, 4));
  EQUAL(((float *)data_of(table))[2], 3);
}

TEST(a_huge_table_takes_memory_only_for_its_rows) {
  NDArrayHandle table, ids;
  int id_type;
  OK(MXNDArrayCreateSparseEx64(1, (int64_t[]){INT64_C(1) << 44, 2}, 2, CPU, 0, 0, F32, 1, (int[]){I64},
                               (int[]){1}, (int64_t[]){0}, &table));
  OK(MXNDArraySyncCopyFromNDArray(keep(table), array_of(F32, LIST(1, 2), LIST(8, 9)), -1));
  OK(MXNDArraySyncCopyFromNDArray(table, IDS(0x1p43), 0));
  OK(MXNDArraySyncCheckFormat(table, true));
  OK(MXNDArrayGetAuxType64(table, 0, &id_type));
  OK(MXNDArrayGetAuxNDArray64(table, 0, &ids));
  EQUAL(id_type, I64);
  HOLDS(keep(ids), 0x1p43);
}

TEST(the_format_check_names_what_is_wrong) {
  List shape = LIST(5, 1);
  FAILS(MXNDArraySyncCheckFormat(table_of(shape, LIST(3, 1), LIST(7, 7)), true), "ascend");
  FAILS(MXNDArraySyncCheckFormat(table_of(shape, LIST(2, 2), LIST(7, 7)), false), "repeats");
  FAILS(MXNDArraySyncCheckFormat(table_of(shape, LIST(5), LIST(7)), true), "row 5");
  FAILS(MXNDArraySyncCheckFormat(table_of(shape, LIST(-1), LIST(7)), true), "row -1");
  FAILS(MXNDArraySyncCheckFormat(table_of(shape, LIST(1, 2), LIST(7)), true), "2 row ids");
}

TEST(what_does_not_suit_a_table_is_refused) {
  NDArrayHandle table = table_of(LIST(5, 2), LIST(1), LIST(7, 8)), out;
  const uint32_t shape[] = {5, 2};
  FAILS(MXNDArrayCreateSparseEx(2, shape, 2, CPU, 0, 0, F32, 0, NULL, NULL, NULL, &out), "storage type is 2");
  FAILS(MXNDArrayCreateSparseEx(1, shape, 2, GPU, 99, 0, F32, 0, NULL, NULL, NULL, &out), "GPU 99");
  FAILS(MXNDArrayCreateSparseEx(1, shape, 2, CPU, 0, 0, F32, 1, (int[]){I32}, NULL, NULL, &out), "int64");
  FAILS(MXNDArraySyncCopyFromNDArray(table, VECTOR(1, 2, 3), -1), "whole rows");
  FAILS(MXNDArraySyncCopyFromNDArray(table, VECTOR(0.5), 0), "0.5");
  FAILS(MXNDArraySyncCopyFromNDArray(table, IDS(0), 1), "aux array 1");
  FAILS(MXNDArraySyncCopyFromNDArray(table, empty_table(LIST(5, 2)), 0), "dense");
  FAILS(MXNDArraySyncCopyToCPU(table, (float[10]){0}, 10), "row-sparse");
  FAILS(MXNDArrayGetAuxNDArray(VECTOR(1), 0, &out), "dense");
  SAME(row_ids_of(table), LIST(1));
  SAME(rows_of(table), LIST(7, 8));
}
