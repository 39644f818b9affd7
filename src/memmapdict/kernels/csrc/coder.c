#include "coder.h"

#include "system.h"
#include "workers.h"

#include <stdatomic.h>
#include <stdlib.h>

enum {
    BRIEF_NS = 20000,  /* getting the GIL back from a busy thread takes 5 ms */
    THREAD_NS = 25000, /* the least work for each thread: a sleeping helper arrives too late for less */
    PIECE_NS = 5000,   /* so that threads end together */
    KEPT_CONTEXT_BYTES = 16 << 20, /* level 3 needs 4 MB at most, and level 22 nearly 1 GB */
};

/* A process has one libzstd, which is never unloaded. */
static Zstd zstd;

struct Tools {
    void *compression, *decompression;
    char *scratch;
    size_t scratch_bytes;
};

/* Nobody forks in the middle of a call, so a child can go on with the tools of the thread that it was made from. */
static ThreadSlot tools_slot;

static void free_tools(void *ended) {
    Tools *tools = ended;
    if (tools->compression) zstd.freeCCtx(tools->compression);
    if (tools->decompression) zstd.freeDCtx(tools->decompression);
    free(tools);
}

static Tools *take_tools(void) {
    Tools *tools = slot_value(tools_slot);
    if (tools || !(tools = calloc(1, sizeof *tools)) || set_slot(tools_slot, tools)) return tools;
    free(tools);
    return NULL;
}

static void put_away(Tools *tools) {
    free(tools->scratch);
    tools->scratch = NULL, tools->scratch_bytes = 0;
    if (!tools->compression || zstd.sizeof_CCtx(tools->compression) <= KEPT_CONTEXT_BYTES) return;
    zstd.freeCCtx(tools->compression);
    tools->compression = NULL;
}

void *compression_context(Tools *tools) {
    return tools->compression ? tools->compression : (tools->compression = zstd.createCCtx());
}

void *decompression_context(Tools *tools) {
    return tools->decompression ? tools->decompression : (tools->decompression = zstd.createDCtx());
}

char *scratch(Tools *tools, size_t size) {
    if (size <= tools->scratch_bytes) return tools->scratch;
    free(tools->scratch);
    tools->scratch = malloc(size);
    tools->scratch_bytes = tools->scratch ? size : 0;
    return tools->scratch;
}

typedef struct {
    RowWork *work;
    size_t piece_rows;
    atomic_size_t next;
} Queue;

static void run_pieces(void *task) {
    Queue *queue = task;
    Tools *tools = take_tools();
    if (!tools) return;
    size_t rows = queue->work->rows, step = queue->piece_rows;
    for (size_t row; (row = atomic_fetch_add_explicit(&queue->next, step, memory_order_relaxed)) < rows;)
        for (size_t end = rows - row < step ? rows : row + step; row < end; row++)
            queue->work->run(queue->work, tools, row);
    put_away(tools);
}

int run_rows(RowWork *work) {
    if (!work->rows) return 0;
    double rows = (double)work->rows, shares = work->nanoseconds / THREAD_NS, useful = shares < rows ? shares : rows;
    int threads = useful < 2 ? 1 : allowed_threads();
    if (threads < 0) return -1;
    Queue queue = {.work = work, .piece_rows = 1 + (size_t)(rows * PIECE_NS / (work->nanoseconds + PIECE_NS))};
    PyThreadState *released = work->nanoseconds < BRIEF_NS ? NULL : PyEval_SaveThread();
    share_work(run_pieces, &queue, (useful < threads ? (int)useful : threads) - 1);
    if (released) PyEval_RestoreThread(released);
    if (queue.next) return 0;
    PyErr_NoMemory();
    return -1;
}

/* With a constant `group`, the compiler makes vector code of this. */
static inline __attribute__((always_inline)) void regroup(char *restrict to, const char *restrict from, size_t size,
                                                          size_t group, bool back) {
    size_t count = size / group;
    for (size_t i = 0; i < count; i++)
        for (size_t rank = 0; rank < group; rank++)
            if (back) to[i * group + rank] = from[rank * count + i];
            else to[rank * count + i] = from[i * group + rank];
}

#define REGROUP(back)                                  \
    (group == 2   ? regroup(to, from, size, 2, back)   \
     : group == 4 ? regroup(to, from, size, 4, back)   \
     : group == 8 ? regroup(to, from, size, 8, back)   \
                  : regroup(to, from, size, group, back))

void shuffle(char *restrict to, const char *restrict from, size_t size, size_t group) { REGROUP(false); }
void unshuffle(char *restrict to, const char *restrict from, size_t size, size_t group) { REGROUP(true); }

int to_address(PyObject *number, void *address) { return (*(void **)address = PyLong_AsVoidPtr(number)) || !PyErr_Occurred(); }

static void *function_at(PyObject *address_of, const char *name) {
    PyObject *number = PyErr_Occurred() ? NULL : PyObject_CallFunction(address_of, "s", name);
    void *address = number ? PyLong_AsVoidPtr(number) : NULL;
    Py_XDECREF(number);
    return address;
}

static int find_zstd(PyObject *address_of) {
#define FIND(name) .name = (__typeof__(zstd.name))function_at(address_of, "ZSTD_" #name)
    Zstd found = {
        FIND(createCCtx), FIND(freeCCtx), FIND(sizeof_CCtx), FIND(CCtx_reset), FIND(CCtx_setParameter),
        FIND(CCtx_setPledgedSrcSize), FIND(CCtx_refCDict), FIND(compressBound), FIND(compressStream2),
        FIND(createDCtx), FIND(freeDCtx), FIND(getFrameContentSize), FIND(getDictID_fromFrame),
        FIND(findFrameCompressedSize), FIND(decompress_usingDDict),
    };
    if (PyErr_Occurred()) return -1;
    if (!zstd.createCCtx) zstd = found;
    return 0;
}

/* `RowCoder(address_of)` makes frames with the functions that this finds by name, and `RowCoder()` makes copies. */
static PyObject *new_coder(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *address_of = NULL;
    if (!PyArg_ParseTuple(args, "|O:RowCoder", &address_of) || (address_of && find_zstd(address_of) < 0)) return NULL;
    RowCoder *coder = (RowCoder *)PyType_GenericAlloc(type, 0);
    if (coder && address_of) coder->zstd = &zstd;
    return (PyObject *)coder;
}

static PyMethodDef methods[] = {
    {"encode", coder_encode, METH_VARARGS, NULL},
    {"decode", coder_decode, METH_O, NULL},
    {"check", coder_check, METH_O, NULL},
    {0},
};

static PyType_Spec spec = {
    .name = "memmapdict.kernels._native.RowCoder",
    .basicsize = sizeof(RowCoder),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, new_coder}, {Py_tp_methods, methods}, {0}},
};

int add_coder(PyObject *module) {
    if (create_slot(&tools_slot, free_tools)) return add_type(module, "RowCoder", &spec);
    PyErr_NoMemory();
    return -1;
}
