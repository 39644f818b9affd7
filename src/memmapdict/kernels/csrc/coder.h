/* `RowCoder`: rows to zstd frames or to plain copies, and back. The contract is in compression/row_by_row.py.
 * encode.c and decode.c have its methods, and coder.c what they share. */
#ifndef MEMMAPDICT_CODER_H
#define MEMMAPDICT_CODER_H

#include "buffers.h"

enum { ENTRY_START, ENTRY_BYTES, ENTRY_CHECKSUM, ENTRY_SIZES };

typedef struct {
    const void *bytes;
    size_t size, done;
} ZstdInput;

typedef struct {
    void *bytes;
    size_t size, done;
} ZstdOutput;

/* Functions of libzstd's stable interface, by their own names. We are given their addresses, and link to nothing. */
typedef struct {
    void *(*createCCtx)(void);
    size_t (*freeCCtx)(void *context);
    size_t (*sizeof_CCtx)(const void *context);
    size_t (*CCtx_reset)(void *context, int what);
    size_t (*CCtx_setParameter)(void *context, int parameter, int value);
    size_t (*CCtx_setPledgedSrcSize)(void *context, unsigned long long size);
    size_t (*CCtx_refCDict)(void *context, const void *dictionary);
    size_t (*compressBound)(size_t size);
    size_t (*compressStream2)(void *context, ZstdOutput *output, ZstdInput *input, int ending);
    void *(*createDCtx)(void);
    size_t (*freeDCtx)(void *context);
    unsigned long long (*getFrameContentSize)(const void *frame, size_t size);
    unsigned (*getDictID_fromFrame)(const void *frame, size_t size);
    size_t (*findFrameCompressedSize)(const void *frame, size_t size);
    size_t (*decompress_usingDDict)(void *context, void *out, size_t room, const void *frame, size_t size,
                                    const void *dictionary);
} Zstd;

typedef struct {
    PyObject_HEAD
    const Zstd *zstd; /* NULL for plain copies */
} RowCoder;

/* What one thread works with. It keeps the contexts from call to call. Each function gives NULL for lack of memory. */
typedef struct Tools Tools;
void *compression_context(Tools *tools);
void *decompression_context(Tools *tools);
char *scratch(Tools *tools, size_t size);

/* Rows that can be done in any order. */
typedef struct RowWork RowWork;
struct RowWork {
    size_t rows;
    double nanoseconds; /* an estimate for all of them, on one thread */
    void (*run)(RowWork *, Tools *, size_t row);
};

/* Called with the GIL, which is released unless the work is brief. -1 with an exception set, or 0. */
int run_rows(RowWork *work);

/* From `size` bytes of elements of `group` bytes each, to all their first bytes, all their second, and so on. */
void shuffle(char *restrict to, const char *restrict from, size_t size, size_t group);
void unshuffle(char *restrict to, const char *restrict from, size_t size, size_t group);

/* A converter for "O&": the address that an int holds. */
int to_address(PyObject *number, void *address);

PyObject *coder_encode(PyObject *self, PyObject *args);
PyObject *coder_decode(PyObject *self, PyObject *parts);
PyObject *coder_check(PyObject *self, PyObject *parts);

#endif
