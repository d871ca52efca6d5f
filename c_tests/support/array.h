/* Makes and reads arrays of any element type, in terms of doubles. */
#ifndef TESTS_ARRAY_H
#define TESTS_ARRAY_H

#include "check.h"

enum { F32, F64, F16, U8, I32, I8, I64, BOOL, BF16 = 12 };
enum { CPU = 1, GPU = 2, PINNED = 3 };

/* Where the functions below make arrays. */
extern int array_device;
/* Leaves out a test that touches an array's memory itself. */
#define ONLY_ON_THE_CPU \
  if (array_device != CPU) return

typedef struct {
  size_t count;
  const double *at;
} List;

#define LIST(...) ((List){COUNT(((double[]){__VA_ARGS__})), (double[]){__VA_ARGS__}})
#define NOTHING ((List){0, NULL})

/* These arrays, and the lists below, last until free_arrays. The runner calls it after each test. */
NDArrayHandle keep(NDArrayHandle array);
NDArrayHandle zeros(int dtype, List shape);
NDArrayHandle array_of(int dtype, List shape, List values);
NDArrayHandle filled(int dtype, List shape, double value);
/* float32, holding no rows. */
NDArrayHandle empty_table(List shape);
NDArrayHandle table_of(List shape, List ids, List values);
void free_arrays(void);

#define VECTOR(...) array_of(F32, LIST(LIST(__VA_ARGS__).count), LIST(__VA_ARGS__))
#define IDS(...) array_of(I64, LIST(LIST(__VA_ARGS__).count), LIST(__VA_ARGS__))

void set_values(NDArrayHandle array, List values);
List values_of(NDArrayHandle array);
List shape_of(NDArrayHandle array);
List row_ids_of(NDArrayHandle table);
List rows_of(NDArrayHandle table);
List scaled(List values, double factor);
void *data_of(NDArrayHandle array);

/* The lists are equal, to within float32's rounding. */
#define SAME(actual, expected) check_same(HERE, #actual, actual, expected)
#define HOLDS(array, ...) SAME(values_of(array), LIST(__VA_ARGS__))
#define HOLDS_ONLY(array, value) check_all(HERE, #array, values_of(array), value)
void check_same(const char *file, int line, const char *what, List actual, List expected);
void check_all(const char *file, int line, const char *what, List actual, double expected);

#endif
