#include "pages.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

/* Linux cuts a request short at the device's read-ahead or its largest transfer, seldom less than this. */
enum { REQUEST_BYTES = 128 << 10 };
/* The rest of a longer range is left to read-ahead, which does as well and cannot flood the page cache. */
enum { LONGEST_RANGE = 64 << 20 };

uint64_t clock_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000u + (uint64_t)now.tv_nsec;
}

bool went_to_disk(bool or_faulted) {
    static _Thread_local long blocks, faults;
    struct rusage usage;
#ifdef RUSAGE_THREAD
    if (getrusage(RUSAGE_THREAD, &usage)) return false;
#else
    if (getrusage(RUSAGE_SELF, &usage)) return false;
#endif
    bool went = usage.ru_inblock != blocks || (or_faulted && usage.ru_majflt != faults);
    blocks = usage.ru_inblock;
    faults = usage.ru_majflt;
    return went;
}

static int by_start(const void *left, const void *right) {
    uintptr_t a = ((const Range *)left)->start, b = ((const Range *)right)->start;
    return (a > b) - (a < b);
}

void request_pages(Range *ranges, size_t count) {
    uintptr_t mask = (uintptr_t)sysconf(_SC_PAGESIZE) - 1;
    size_t kept = 0;
    for (size_t i = 0; i < count; i++)
        if (ranges[i].start < ranges[i].end)
            ranges[kept++] = (Range){ranges[i].start & ~mask, (ranges[i].end + mask) & ~mask};
    qsort(ranges, kept, sizeof *ranges, by_start);
    for (size_t i = 0; i < kept;) {
        Range run = ranges[i];
        for (i++; i < kept && ranges[i].start <= run.end; i++)
            if (ranges[i].end > run.end) run.end = ranges[i].end;
        if (run.end - run.start > LONGEST_RANGE) run.end = run.start + LONGEST_RANGE;
        /* It is only advice: where it fails, the copy faults the pages in. */
        for (uintptr_t at = run.start; at < run.end; at += REQUEST_BYTES)
            madvise((void *)at, run.end - at < REQUEST_BYTES ? run.end - at : REQUEST_BYTES, MADV_WILLNEED);
    }
}
