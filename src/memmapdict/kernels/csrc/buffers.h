/* Borrowing the memory of Python's arrays. On failure these return -1 with an exception set, and hold nothing. */
#ifndef MEMMAPDICT_BUFFERS_H
#define MEMMAPDICT_BUFFERS_H

#include "module.h"

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* A C-contiguous array of any dtype. */
int borrow_bytes(PyObject *array, Py_buffer *view, bool writable);

/* A C-contiguous int64 array, which need not be aligned. */
int borrow_integers(PyObject *array, Py_buffer *view, const char *name);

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
