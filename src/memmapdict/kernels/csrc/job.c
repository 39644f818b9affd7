/* A fault on a page that is not cached reads the whole read-ahead window around it, and waits. So a cold batch first
 * asks for exactly its pages, all at once. That costs a system call a row, which a warm batch must not pay.
 *
 * Two things tell us that data is cold. A probe asks for a few of the batch's rows and sees whether the disk was
 * read: it is made on a table's first batch, now and then after it, and on every large one. And the warm copy watches
 * the clock: after a piece that took too long, it checks whether the disk was why, and if so hands the rest to the
 * cold path. Data is warm again when enough batches in a row have read nothing. */
#include "job.h"

#include "copy.h"
#include "workers.h"

#include <stdlib.h>

enum {
    THREADED_BYTES = 512 << 10, /* about 50 us of copying: a sleeping helper arrives too late for less */
    PIECE_BYTES = 64 << 10,     /* about 5 us, so that threads end together; 256 KiB was 15% slower */
    ROW_COST = 128, /* a row's cache miss takes as long as copying this many bytes */
    BRIEF_BYTES = 16 << 10, /* about 2 us, where getting the GIL back from a busy thread takes 5 ms */
    PROBED_ROWS = 4,
    WARY_ROWS = 1 + 4 + 16,
    PROBED_BYTES = 8 << 20, /* a probe takes 6 us: about 1% of a batch this large */
    PROBE_NS = 50000000,
    STALL_NS = 50000, /* longer than a warm piece takes, and shorter than a read from the fastest disks */
    COLD_REQUESTS = 1024, /* a needless request takes 1 us, so these cost about as much as one fault saves */
    LEAST_COLD_BATCHES = 4,
    WINDOW_BYTES = 32 << 20, /* asked for at once: enough to keep a disk busy, too little to evict itself */
    MOST_PREFETCHED_WINDOWS = 8,
    SCAN_BYTES = 8 << 20, /* an unbroken batch this large is a scan by itself */
    PAGE_BYTES = 4096,
};

#define PEEK(field) atomic_load_explicit(&(field), memory_order_relaxed)
#define POKE(field, value) atomic_store_explicit(&(field), (value), memory_order_relaxed)

static size_t least(size_t a, size_t b) { return a < b ? a : b; }
static size_t at_least_one(size_t n) { return n ? n : 1; }
static double cost(const Job *job) { return (double)job->bytes + (double)job->rows * (double)job->columns * ROW_COST; }
static bool probe_is_due(const Job *job) { return clock_ns() - PEEK(job->heat->probed) > PROBE_NS; }

bool job_is_large(const Job *job) { return cost(job) >= THREADED_BYTES; }

bool job_is_brief(const Job *job) { return cost(job) <= BRIEF_BYTES && !PEEK(job->heat->cold) && !probe_is_due(job); }

void follow_scan(Job *job, uint64_t first, uint64_t end, bool unbroken) {
    job->sequential = unbroken && (first == PEEK(job->heat->reached) || job->bytes >= SCAN_BYTES);
    POKE(job->heat->reached, end);
}

/* Some of a job's rows, cut into pieces of `block` rows by `group` columns, which threads claim in order. */
typedef struct {
    const Job *job;
    size_t first, last, block, group, groups, pieces;
    bool watched;
    uint64_t patience;
    atomic_size_t next;
    atomic_bool stalled, abandoned;
} Pass;

static bool stalled(Pass *pass, uint64_t *since) {
    uint64_t before = *since;
    *since = clock_ns();
    if (*since - before < pass->patience || !went_to_disk(!pass->job->writes)) return false;
    pass->stalled = true;
    return true;
}

/* The very first rows go in growing steps, so that a wholly cold batch is found out at its first fault. */
static bool copy_warily(Pass *pass, size_t column, size_t first, size_t last, uint64_t *since) {
    for (size_t row = first; row < least(first + WARY_ROWS, last); row++) /* or each step would wait for memory anew */
        fetch_line((const void *)pass->job->range(pass->job, column, row).start);
    for (size_t step = 1; first + step < last; first += step, step *= 4) {
        pass->job->copy(pass->job, column, first, first + step);
        if (stalled(pass, since)) return false;
    }
    pass->job->copy(pass->job, column, first, last);
    return true;
}

static void copy_pieces(void *task) {
    Pass *pass = task;
    const Job *job = pass->job;
    uint64_t since = pass->watched ? clock_ns() : 0;
    while (!PEEK(pass->stalled)) {
        size_t piece = atomic_fetch_add_explicit(&pass->next, 1, memory_order_relaxed);
        if (piece >= pass->pieces) return;
        size_t first = pass->first + piece / pass->groups * pass->block, last = least(first + pass->block, pass->last);
        size_t turn = piece % pass->groups * pass->group;
        for (size_t end = least(turn + pass->group, job->columns); turn < end; turn++) {
            /* The widest column swaps places with the first: it is the likeliest to be cold. */
            size_t column = turn == 0 ? job->widest : turn == job->widest ? 0 : turn;
            if (piece || turn || !pass->watched) {
                job->copy(job, column, first, last);
            } else if (!copy_warily(pass, column, first, last, &since)) {
                pass->abandoned = true;
                return;
            }
        }
        if (pass->watched) stalled(pass, &since);
    }
}

/* Copy the rows from `*first` to `last`, and move `*first` past those that are done. If `watched`, stop and return
 * false on having waited for the disk. Rows that were partly done are then done again, in order, which is harmless. */
static bool copy_rows(const Job *job, size_t *first, size_t last, bool watched) {
    size_t count = last - *first;
    size_t block = at_least_one(least(least(BLOCK_ROWS, count), PIECE_BYTES / at_least_one(job->widest_bytes)));
    size_t mean_bytes = at_least_one(job->bytes / job->rows / job->columns);
    size_t group = at_least_one(least(BLOCK_ROWS, PIECE_BYTES / mean_bytes) / block);
    size_t groups = (job->columns + group - 1) / group;
    Pass pass = {
        .job = job,
        .first = *first,
        .last = last,
        .block = block,
        .group = group,
        .groups = groups,
        .pieces = (count + block - 1) / block * groups,
        .watched = watched,
        .patience = STALL_NS + block * job->widest_bytes / 8,
    };
    /* Each thread gets at least half of what makes a job large, or waking it would cost more than it gives. */
    size_t useful = (size_t)(cost(job) * (double)count / (double)job->rows / (THREADED_BYTES / 2));
    share_work(copy_pieces, &pass, (int)least(least((size_t)job->threads, useful), pass.pieces) - 1);
    if (!pass.abandoned) *first = least(*first + pass.next / groups * block, last);
    return !pass.stalled;
}

static bool probe_finds_cold(const Job *job) {
    if (job->bytes < PROBED_BYTES && !probe_is_due(job)) return false;
    POKE(job->heat->probed, clock_ns());
    if (job->sequential) return false;
    Range ranges[PROBED_ROWS];
    size_t count = least(PROBED_ROWS, job->rows);
    for (size_t i = 0; i < count; i++) {
        ranges[i] = job->range(job, job->widest, i * job->rows / count);
        ranges[i].end = least(ranges[i].end, ranges[i].start + PAGE_BYTES);
    }
    went_to_disk(false);
    request_pages(ranges, count);
    return went_to_disk(false);
}

/* Ask for the pages of as many rows from `first` on as make a window, and return where those end. */
static size_t request_window(const Job *job, size_t first) {
    size_t count = least(at_least_one(WINDOW_BYTES / (job->bytes / job->rows + job->columns * PAGE_BYTES)),
                         job->rows - first);
    Range *ranges = malloc(count * job->columns * sizeof *ranges);
    if (!ranges) return first + count;
    for (size_t column = 0; column < job->columns; column++)
        for (size_t i = 0; i < count; i++) ranges[column * count + i] = job->range(job, column, first + i);
    request_pages(ranges, count * job->columns);
    free(ranges);
    return first + count;
}

/* What `cold` becomes after asking for the pages of `count` rows. Small batches count for little, so that a few warm
 * writes between cold reads do not hide those. */
static int next_cold(const Job *job, int cold, size_t count) {
    if (went_to_disk(!job->writes)) return COLD_REQUESTS;
    size_t requests = count * (job->columns + job->bytes / job->rows / PAGE_BYTES / 4);
    int spent = (int)least(requests, COLD_REQUESTS / LEAST_COLD_BATCHES);
    return cold > spent ? cold - spent : 0;
}

void run_job(const Job *job) {
    if (!job->bytes) return;
    size_t done = 0;
    int cold = PEEK(job->heat->cold);
    if (!cold && probe_finds_cold(job)) cold = COLD_REQUESTS;
    if (job->sequential) {
        copy_rows(job, &done, job->rows, false);
        return;
    }
    while (done < job->rows) {
        if (cold) {
            size_t first = done;
            went_to_disk(false);
            copy_rows(job, &done, request_window(job, first), false);
            cold = next_cold(job, cold, done - first);
        } else if (copy_rows(job, &done, job->rows, true)) {
            return;
        } else {
            cold = 1; /* on trial: the read that was noticed may have been an earlier one, of another file */
        }
        POKE(job->heat->cold, cold);
    }
}

void prefetch_job(const Job *job) {
    if (!job->bytes) return;
    int cold = PEEK(job->heat->cold);
    if (!cold && !probe_finds_cold(job)) return;
    size_t done = 0;
    went_to_disk(false);
    for (int windows = 0; done < job->rows && windows < MOST_PREFETCHED_WINDOWS; windows++)
        done = request_window(job, done);
    /* The gather that follows will find its pages in the cache, so it is here that cold data shows. */
    POKE(job->heat->cold, next_cold(job, cold ? cold : COLD_REQUESTS, done));
}
