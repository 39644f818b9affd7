/* The innermost loops: between scattered rows of one size and packed memory. */
#ifndef MEMMAPDICT_COPY_H
#define MEMMAPDICT_COPY_H

#include <stdbool.h>
#include <stddef.h>

/* Into the second-level cache, which can wait for far more lines at once than the first: random small rows were copied
 * in half the time. */
static inline void fetch_line(const void *address) { __builtin_prefetch(address, 0, 1); }

typedef struct {
    size_t run_rows; /* how many rows follow one another in memory, on average: long runs are copied as one */
    bool stream;     /* the batch is too large for the caches, so write past them */
} CopyStyle;

void gather_rows(char *out, char *const *rows, size_t count, size_t size, CopyStyle style);

/* Writes in order, and skips a NULL row. `step` is `size`, or 0 to give every row the same value. */
void scatter_rows(char *const *rows, const char *values, size_t step, size_t count, size_t size, CopyStyle style);

/* One piece of any size. After streaming, call `finish_streaming` before anyone else is told of the bytes. */
void copy_bytes(char *to, const char *from, size_t size, bool stream);
void finish_streaming(void);

#endif
