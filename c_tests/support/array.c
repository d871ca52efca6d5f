#include "array.h"

#include <math.h>

enum { MAX_DIMENSIONS = 8 };

int array_device = CPU;
static NDArrayHandle arrays[4096];
static void *blocks[16384];
static size_t array_count, block_count;

NDArrayHandle keep(NDArrayHandle array) {
  CHECK(array_count < COUNT(arrays));
  return arrays[array_count++] = array;
}

/* Room for `count` elements of any type. */
static void *room_for(size_t count) {
  void *block = calloc(count + 1, sizeof(double));
  CHECK(block && block_count < COUNT(blocks));
  return blocks[block_count++] = block;
}

void free_arrays(void) {
  while (array_count > 0) OK(MXNDArrayFree(arrays[--array_count]));
  while (block_count > 0) free(blocks[--block_count]);
}

typedef union {
  float value;
  uint32_t bits;
} Float;

/* Scaling by 2^-112 moves a float's exponent to where float16 has it. Extra digits are cut off. */
static uint16_t to_half(double value) {
  return (uint16_t)((value < 0) << 15 | (Float){(float)(fabs(value) * 0x1p-112)}.bits >> 13);
}

static double from_half(uint16_t half) {
  return (Float){.bits = (half & 0x7fffu) << 13}.value * (half >> 15 ? -0x1p112 : 0x1p112);
}

static void encode(int dtype, void *data, size_t i, double value) {
  switch (dtype) {
    case F32: ((float *)data)[i] = (float)value; break;
    case F64: ((double *)data)[i] = value; break;
    case F16: ((uint16_t *)data)[i] = to_half(value); break;
    case BF16: ((uint16_t *)data)[i] = (uint16_t)((Float){(float)value}.bits >> 16); break;
    case I8: ((int8_t *)data)[i] = (int8_t)value; break;
    case I32: ((int32_t *)data)[i] = (int32_t)value; break;
    case I64: ((int64_t *)data)[i] = (int64_t)value; break;
    default: ((uint8_t *)data)[i] = (uint8_t)value;
  }
}

static double decode(int dtype, const void *data, size_t i) {
  switch (dtype) {
    case F32: return ((const float *)data)[i];
    case F64: return ((const double *)data)[i];
    case F16: return from_half(((const uint16_t *)data)[i]);
    case BF16: return (Float){.bits = (uint32_t)((const uint16_t *)data)[i] << 16}.value;
    case I8: return ((const int8_t *)data)[i];
    case I32: return ((const int32_t *)data)[i];
    case I64: return (double)((const int64_t *)data)[i];
    default: return ((const uint8_t *)data)[i];
  }
}

static int dtype_of(NDArrayHandle array) {
  int dtype;
  OK(MXNDArrayGetDType(array, &dtype));
  return dtype;
}

static size_t elements(List shape) {
  size_t count = 1;
  for (size_t i = 0; i < shape.count; i++) count *= (size_t)shape.at[i];
  return count;
}

static const uint32_t *extents(List shape) {
  uint32_t *converted = room_for(shape.count);
  for (size_t i = 0; i < shape.count; i++) converted[i] = (uint32_t)shape.at[i];
  return converted;
}

NDArrayHandle zeros(int dtype, List shape) {
  NDArrayHandle array;
  OK(MXNDArrayCreateEx(extents(shape), (uint32_t)shape.count, array_device, 0, 0, dtype, &array));
  return keep(array);
}

void set_values(NDArrayHandle array, List values) {
  int dtype = dtype_of(array);
  void *data = room_for(values.count);
  for (size_t i = 0; i < values.count; i++) encode(dtype, data, i, values.at[i]);
  OK(MXNDArraySyncCopyFromCPU(array, data, values.count));
}

NDArrayHandle array_of(int dtype, List shape, List values) {
  NDArrayHandle array = zeros(dtype, shape);
  set_values(array, values);
  return array;
}

NDArrayHandle filled(int dtype, List shape, double value) {
  size_t count = elements(shape);
  double *values = room_for(count);
  for (size_t i = 0; i < count; i++) values[i] = value;
  return array_of(dtype, shape, (List){count, values});
}

/* MXNet must be told at once how many rows a table will be given. */
static NDArrayHandle table_for(List shape, size_t rows) {
  NDArrayHandle table;
  OK(MXNDArrayCreateSparseEx(1, extents(shape), (uint32_t)shape.count, array_device, 0, rows == 0, F32, 1,
                             (int[]){I64}, (uint32_t[]){1}, (uint32_t[]){(uint32_t)rows}, &table));
  return keep(table);
}

NDArrayHandle empty_table(List shape) { return table_for(shape, 0); }

NDArrayHandle table_of(List shape, List ids, List values) {
  NDArrayHandle table = table_for(shape, ids.count);
  CHECK(shape.count == 2);
  NDArrayHandle rows = array_of(F32, LIST(values.count / shape.at[1], shape.at[1]), values);
  OK(MXNDArraySyncCopyFromNDArray(table, rows, -1));
  OK(MXNDArraySyncCopyFromNDArray(table, array_of(I64, LIST(ids.count), ids), 0));
  return table;
}

List shape_of(NDArrayHandle array) {
  int ndim;
  const int *shape;
  OK(MXNDArrayGetShapeEx(array, &ndim, &shape));
  CHECK(ndim >= 0 && ndim <= MAX_DIMENSIONS);
  double *converted = room_for((size_t)ndim);
  for (int i = 0; i < ndim; i++) converted[i] = shape[i];
  return (List){(size_t)ndim, converted};
}

List values_of(NDArrayHandle array) {
  size_t count = elements(shape_of(array));
  int dtype = dtype_of(array);
  void *data = room_for(count);
  double *values = room_for(count);
  OK(MXNDArraySyncCopyToCPU(array, data, count));
  for (size_t i = 0; i < count; i++) values[i] = decode(dtype, data, i);
  return (List){count, values};
}

List row_ids_of(NDArrayHandle table) {
  NDArrayHandle ids;
  OK(MXNDArrayWaitToRead(table));
  OK(MXNDArrayGetAuxNDArray(table, 0, &ids));
  return values_of(keep(ids));
}

List rows_of(NDArrayHandle table) {
  NDArrayHandle rows;
  OK(MXNDArrayWaitToRead(table));
  OK(MXNDArrayGetDataNDArray(table, &rows));
  return values_of(keep(rows));
}

List scaled(List values, double factor) {
  double *products = room_for(values.count);
  for (size_t i = 0; i < values.count; i++) products[i] = values.at[i] * factor;
  return (List){values.count, products};
}

void *data_of(NDArrayHandle array) {
  void *data;
  OK(MXNDArrayGetData(array, &data));
  return data;
}

static void check_element(const char *file, int line, const char *what, List list, size_t i, double expected) {
  if (fabs(list.at[i] - expected) <= 1e-6 * fabs(expected)) return;
  fail_at(file, line, "element %zu of %s is %.9g, not %.9g", i, what, list.at[i], expected);
}

void check_same(const char *file, int line, const char *what, List actual, List expected) {
  if (actual.count != expected.count) {
    fail_at(file, line, "%s has %zu elements, not %zu", what, actual.count, expected.count);
  }
  for (size_t i = 0; i < actual.count; i++) check_element(file, line, what, actual, i, expected.at[i]);
}

void check_all(const char *file, int line, const char *what, List actual, double expected) {
  if (actual.count == 0) fail_at(file, line, "%s is empty", what);
  for (size_t i = 0; i < actual.count; i++) check_element(file, line, what, actual, i, expected);
}
