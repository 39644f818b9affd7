/* How a copy is carried out: in what pieces, on how many threads, and whether the disk is asked first. */
#ifndef MEMMAPDICT_JOB_H
#define MEMMAPDICT_JOB_H

#include "pages.h"

#include <stdatomic.h>

enum {
    BLOCK_ROWS = 256, /* the most rows that `copy` is given at once */
    /* With a 32 MB cache, streaming stores win 30% at 51 MB, lose 25% at 2 MB, and break even near here once the
     * batch's reader is counted. */
    STREAMED_BYTES = 16 << 20,
};

/* What is known of the page cache behind some memory. All zeros is a valid start. Threads race on it freely: it
 * decides only how fast a copy is. */
typedef struct {
    atomic_int cold;          /* how many more requests may prove needless before the data counts as warm */
    _Atomic uint64_t probed;  /* when the page cache was last sampled */
    _Atomic uint64_t reached; /* where the last batch ended */
} Heat;

/* A table of independent pieces of memory: a column is a leaf, or the one array of values. */
typedef struct Job Job;
struct Job {
    size_t rows, columns;
    size_t bytes;        /* in all */
    size_t widest;       /* the column with the most bytes */
    size_t widest_bytes; /* its bytes a row */
    int threads;
    bool writes;
    bool sequential; /* left to the kernel's read-ahead */
    Heat *heat;
    void (*copy)(const Job *, size_t column, size_t first, size_t last);
    Range (*range)(const Job *, size_t column, size_t row);
};

/* Set `sequential` for a batch that goes from `first` to `end`, in any unit; `unbroken` if it skips nothing. */
void follow_scan(Job *job, uint64_t first, uint64_t end, bool unbroken);

/* Whether more threads could be of use. */
bool job_is_large(const Job *job);

/* Whether the job is too short to be worth releasing the GIL for, and is not expected to wait for the disk. */
bool job_is_brief(const Job *job);

void run_job(const Job *job);

/* If the data was cold lately, start reading what the job will need. */
void prefetch_job(const Job *job);

#endif
