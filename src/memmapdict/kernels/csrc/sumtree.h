/* The tree of priorities. sumtree.py has the layout. */
#ifndef MEMMAPDICT_SUMTREE_H
#define MEMMAPDICT_SUMTREE_H

#include "buffers.h"

enum { MOST_LEVELS = 24, TREE_BLOCK = 256 };

typedef struct {
    Py_buffer views[2];
    size_t leaves, levels;
    double *sums[MOST_LEVELS], *mins[MOST_LEVELS]; /* level 0 is the leaves, and the last holds only the root */
    size_t groups[MOST_LEVELS];
} Tree;

/* Like those of buffers.h. A tree is given back by releasing its two views. */
int borrow_doubles(PyObject *array, Py_buffer *view, bool writable);
int borrow_tree(Tree *tree, PyObject *leaves, PyObject *nodes, bool writable);

/* Set up to TREE_BLOCK leaves, which are in range, and the nodes above them. This uses up `slots`. */
void set_block(const Tree *tree, size_t *slots, const double *values, size_t count);

#endif
