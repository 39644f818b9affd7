/* The tree of priorities. sumtree.py has the layout, and adds in the same order, so both give the same bits. */
#include "sumtree.h"

#include "copy.h"

#include <math.h>

enum { FAN = 8, BLOCK = TREE_BLOCK };

int borrow_doubles(PyObject *array, Py_buffer *view, bool writable) {
    if (borrow_bytes(array, view, writable) < 0) return -1;
    if (view->itemsize == sizeof(double) && (uintptr_t)view->buf % sizeof(double) == 0) return 0;
    PyBuffer_Release(view);
    PyErr_SetString(PyExc_ValueError, "the array is not of aligned float64s");
    return -1;
}

int borrow_tree(Tree *tree, PyObject *leaves, PyObject *nodes, bool writable) {
    if (borrow_doubles(leaves, &tree->views[0], writable) < 0) return -1;
    if (borrow_doubles(nodes, &tree->views[1], writable) < 0) {
        release_all(tree->views, 1);
        return -1;
    }
    size_t half = integer_count(&tree->views[1]) / 2, used = 0, starts[MOST_LEVELS] = {0};
    tree->leaves = integer_count(&tree->views[0]);
    tree->groups[0] = tree->leaves / FAN;
    size_t level = 0;
    do {
        level++;
        starts[level] = used;
        tree->groups[level] = (tree->groups[level - 1] + FAN - 1) / FAN;
        used += tree->groups[level] * FAN;
    } while (tree->groups[level - 1] > 1);
    tree->levels = level + 1;
    if (!tree->leaves || tree->leaves % FAN || 2 * used != integer_count(&tree->views[1])) {
        release_all(tree->views, 2);
        PyErr_SetString(PyExc_ValueError, "the nodes do not fit the leaves");
        return -1;
    }
    tree->sums[0] = tree->mins[0] = tree->views[0].buf;
    for (level = 1; level < tree->levels; level++) {
        tree->sums[level] = (double *)tree->views[1].buf + starts[level];
        tree->mins[level] = tree->sums[level] + half;
    }
    return 0;
}

/* Of doubles that are not negative, the bits are in the order of the values. Less one, zero comes last. */
static inline double least_positive(const double *values) {
    uint64_t least = UINT64_MAX, bits;
    for (int i = 0; i < FAN; i++) {
        memcpy(&bits, &values[i], sizeof bits);
        least = bits - 1 < least ? bits - 1 : least;
    }
    double found;
    least++;
    memcpy(&found, &least, sizeof found);
    return found;
}

/* Each node is summed afresh from its children, so no error builds up. A level at a time overlaps the cache misses. */
static void sum_upwards(const Tree *tree, size_t *at, size_t count) {
    for (size_t level = 1; level < tree->levels; level++) {
        size_t kept = 0, groups = tree->groups[level - 1];
        if (groups <= count) {
            for (; kept < groups; kept++) at[kept] = kept;
        } else {
            for (size_t i = 0; i < count; i++) {
                size_t node = at[i] / FAN;
                if (kept && at[kept - 1] == node) continue;
                at[kept++] = node;
                fetch_line(&tree->sums[level][node]);
                fetch_line(&tree->mins[level][node]);
            }
        }
        count = kept;
        for (size_t i = 0; i < count; i++) {
            const double *children = &tree->sums[level - 1][at[i] * FAN];
            double sum = children[0];
            for (int child = 1; child < FAN; child++) sum += children[child];
            tree->sums[level][at[i]] = sum;
            tree->mins[level][at[i]] = least_positive(&tree->mins[level - 1][at[i] * FAN]);
        }
    }
}

void set_block(const Tree *tree, size_t *slots, const double *values, size_t count) {
    for (size_t i = 0; i < count; i++) {
        fetch_line(&tree->sums[0][slots[i]]);
        fetch_line(&tree->sums[1][slots[i] / FAN]);
        fetch_line(&tree->mins[1][slots[i] / FAN]);
    }
    for (size_t i = 0; i < count; i++) tree->sums[0][slots[i]] = values[i];
    sum_upwards(tree, slots, count);
}

static bool set_leaves(const Tree *tree, const Py_buffer *slots, const double *values) {
    size_t count = integer_count(slots), at[BLOCK];
    for (size_t i = 0; i < count; i++)
        if ((uint64_t)integer_at(slots, i) >= tree->leaves) return false;
    for (size_t first = 0; first < count; first += BLOCK) {
        size_t size = count - first < BLOCK ? count - first : BLOCK;
        for (size_t i = 0; i < size; i++)
            if ((at[i] = (size_t)integer_at(slots, first + i)) >= tree->leaves) return false;
        set_block(tree, at, values + first, size);
    }
    return true;
}

static PyObject *tree_set(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *leaves, *nodes, *slot_array, *value_array, *result = NULL;
    Tree tree;
    Py_buffer slots, values;
    if (!PyArg_ParseTuple(args, "OOOO:tree_set", &leaves, &nodes, &slot_array, &value_array)) return NULL;
    if (borrow_tree(&tree, leaves, nodes, true) < 0) return NULL;
    if (borrow_integers(slot_array, &slots, "slots") == 0) {
        if (borrow_doubles(value_array, &values, false) == 0) {
            if (values.len != slots.len) PyErr_SetString(PyExc_ValueError, "each slot needs one value");
            else if (!set_leaves(&tree, &slots, values.buf)) PyErr_SetString(PyExc_IndexError, "a slot is out of range");
            else result = Py_NewRef(Py_None);
            PyBuffer_Release(&values);
        }
        PyBuffer_Release(&slots);
    }
    release_all(tree.views, 2);
    return result;
}

/* Writers may be changing the nodes, so nothing that is read can take the descent out of range. */
static void descend(const Tree *tree, double *points, int64_t *slots, size_t count) {
    double total = tree->sums[tree->levels - 1][0], rest[BLOCK];
    size_t at[BLOCK];
    for (size_t i = 0; i < count; i++) at[i] = 0, rest[i] = points[i] * total;
    for (size_t level = tree->levels - 1; level-- > 0;) {
        size_t last = level ? tree->groups[level - 1] - 1 : tree->leaves - 1;
        for (size_t i = 0; i < count; i++) {
            const double *children = &tree->sums[level][at[i] * FAN];
            double before[FAN] = {0};
            size_t passed = 0;
            for (int child = 1; child < FAN; child++) {
                before[child] = before[child - 1] + children[child - 1];
                passed += before[child] <= rest[i];
            }
            rest[i] -= before[passed];
            at[i] = at[i] * FAN + passed < last ? at[i] * FAN + passed : last;
            if (level) fetch_line(&tree->sums[level - 1][at[i] * FAN]);
        }
    }
    for (size_t i = 0; i < count; i++) slots[i] = (int64_t)at[i], points[i] = tree->sums[0][at[i]];
}

typedef struct {
    long long first, stop, capacity;
    double beta;
} Draw;

static size_t draw_rows(const Tree *tree, Draw draw, double *values, int64_t *ids, float *weights, size_t count) {
    for (size_t first = 0; first < count; first += BLOCK)
        descend(tree, values + first, ids + first, count - first < BLOCK ? count - first : BLOCK);
    double least = tree->mins[tree->levels - 1][0];
    int64_t start = draw.first % draw.capacity;
    size_t kept = 0;
    if (!(least > 0)) least = INFINITY;
    for (size_t i = 0; i < count; i++) {
        int64_t position = ids[i] - start + (ids[i] < start ? draw.capacity : 0);
        if (!(values[i] > 0) || position >= draw.stop - draw.first) continue;
        least = values[i] < least ? values[i] : least;
        ids[kept] = draw.first + position, values[kept++] = values[i];
    }
    for (size_t i = 0; i < kept; i++) weights[i] = (float)pow(least / values[i], draw.beta);
    return kept;
}

static PyObject *tree_draw(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *leaves, *nodes, *arrays[3], *result = NULL;
    Tree tree;
    Draw draw;
    Py_buffer views[3];
    if (!PyArg_ParseTuple(args, "OOLLLdOOO:tree_draw", &leaves, &nodes, &draw.first, &draw.stop, &draw.capacity,
                          &draw.beta, &arrays[0], &arrays[1], &arrays[2]) ||
        borrow_tree(&tree, leaves, nodes, false) < 0)
        return NULL;
    int held = 0;
    while (held < 3 && (held < 2 ? borrow_doubles : borrow_bytes)(arrays[held], &views[held], true) == 0) held++;
    if (held == 3) {
        if (views[1].len != views[0].len || 2 * views[2].len != views[0].len || (uintptr_t)views[2].buf % sizeof(float) ||
            draw.first < 0 || draw.stop < draw.first || draw.capacity < 1)
            PyErr_SetString(PyExc_ValueError, "each point needs one id and one weight, in a ring that can be");
        else
            result = PyLong_FromSize_t(
                draw_rows(&tree, draw, views[0].buf, views[1].buf, views[2].buf, integer_count(&views[0])));
    }
    release_all(views, (size_t)held);
    release_all(tree.views, 2);
    return result;
}

static PyObject *even_draw(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *point_array, *id_array, *result = NULL;
    long long first, stop;
    Py_buffer points, ids;
    if (!PyArg_ParseTuple(args, "LLOO:even_draw", &first, &stop, &point_array, &id_array) ||
        borrow_doubles(point_array, &points, false) < 0)
        return NULL;
    if (borrow_doubles(id_array, &ids, true) == 0) {
        if (ids.len != points.len || first < 0 || stop <= first) {
            PyErr_SetString(PyExc_ValueError, "each point needs one id, in a ring that has rows");
        } else {
            for (size_t i = 0; i < integer_count(&ids); i++)
                ((int64_t *)ids.buf)[i] = first + (int64_t)(((double *)points.buf)[i] * (double)(stop - first));
            result = Py_NewRef(Py_None);
        }
        PyBuffer_Release(&ids);
    }
    PyBuffer_Release(&points);
    return result;
}

static PyObject *tree_values(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *array;
    double alpha, limit;
    Py_buffer view;
    if (!PyArg_ParseTuple(args, "Odd:tree_values", &array, &alpha, &limit) || borrow_doubles(array, &view, true) < 0)
        return NULL;
    double *values = view.buf;
    size_t count = integer_count(&view), sound = 0;
    while (sound < count && values[sound] >= 0 && values[sound] < limit) sound++;
    for (size_t i = 0; sound == count && i < count; i++) values[i] = values[i] > 0 ? pow(values[i], alpha) : 0;
    PyBuffer_Release(&view);
    return PyLong_FromSize_t(sound);
}

static PyMethodDef functions[] = {
    {"tree_set", tree_set, METH_VARARGS, "See sumtree.py."},
    {"tree_draw", tree_draw, METH_VARARGS, "See sumtree.py."},
    {"tree_values", tree_values, METH_VARARGS, "See sumtree.py."},
    {"even_draw", even_draw, METH_VARARGS, "See sumtree.py."},
    {0},
};

int add_sumtree(PyObject *module) { return PyModule_AddFunctions(module, functions); }
