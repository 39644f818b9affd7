/* Borrowing the memory of Python's arrays. On failure these return -1 with an exception set, and hold nothing. */
#ifndef MEMMAPDICT_BUFFERS_H
#define MEMMAPDICT_BUFFERS_H

#include "module.h"

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* A C-contiguous array of any dtype. */
int borrow_bytes(PyObject *array, Py_buffer *view, bool writable);

/* Of a view that has a format. */
bool is_int64(const Py_buffer *view);

/* A C-contiguous int64 array, which need not be aligned. */
int borrow_integers(PyObject *array, Py_buffer *view, const char *name);

enum { MOST_DIMS = 64 }; /* NumPy's */

typedef struct {
    size_t dims;
    int64_t sizes[MOST_DIMS];
} Shape;

/* From a tuple of ints. */
int read_shape(PyObject *tuple, Shape *shape);

/* A new array of this dtype and the two shapes end to end, borrowed. `row` may be NULL. A large one is the pool's. */
PyObject *new_array(PyObject *dtype, const Shape *batch, const int64_t *row, size_t row_dims, size_t bytes,
                    Py_buffer *view);

/* SIZE_MAX if it overflows. */
static inline size_t product_or_most(size_t a, size_t b) {
    size_t product;
    return __builtin_mul_overflow(a, b, &product) ? SIZE_MAX : product;
}

static inline size_t size_of(const Shape *shape) {
    size_t size = 1;
    for (size_t dim = 0; dim < shape->dims; dim++) size = product_or_most(size, (size_t)shape->sizes[dim]);
    return size;
}

void release_all(Py_buffer *views, size_t count);

/* A sequence as a tuple, which no other thread can change; NULL unless it has `count` items. */
PyObject *tuple_of(PyObject *sequence, size_t count, const char *name);

static inline size_t integer_count(const Py_buffer *view) { return (size_t)view->len / sizeof(int64_t); }

/* Another thread may be writing to the array. The empty asm keeps the compiler from reading a checked value anew. */
static inline int64_t integer_at(const Py_buffer *view, size_t i) {
    int64_t value;
    memcpy(&value, (const char *)view->buf + i * sizeof value, sizeof value);
    __asm__("" : "+r"(value));
    return value;
}

#endif
