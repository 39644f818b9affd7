/* The `BatchFormat` of interface.py: the dtype and row shape of each leaf of a batch, and how their keys nest. */
#ifndef MEMMAPDICT_FORMAT_H
#define MEMMAPDICT_FORMAT_H

#include "buffers.h"
#include "dlpack.h"

enum {
    FEW_LEAVES = 16,       /* whose buffers are kept on the stack */
    SMALL_BYTES = 1 << 18, /* up to here, copying values is quicker than finding out whether they overlap a leaf */
};

typedef struct {
    PyObject *dtype;
    Element element;
    size_t dims, bytes;
    int64_t *sizes;
} RowType;

typedef struct {
    PyObject_HEAD
    PyObject *tree;
    size_t count, row_bytes, widest;
    RowType *leaves;
} Format;

/* NULL, with an exception set, if it is not one. */
Format *as_format(PyObject *object);

/* `few`, which has FEW_LEAVES places, or new memory for `PyMem_Free`. */
Py_buffer *room_for_views(const Format *format, Py_buffer *few);

/* The checked values of a write. Each has the bytes of all the rows, or of the one row that they all get. */
typedef struct {
    size_t count;
    Py_buffer *views, few[FEW_LEAVES];
} Columns;

int borrow_columns(Columns *columns, const Format *format, PyObject *sequence, size_t rows);
void release_columns(Columns *columns);

#endif
