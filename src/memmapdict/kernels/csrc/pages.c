#include "pages.h"

#include <stdlib.h>

/* The rest of a longer range is left to read-ahead, which does as well and cannot flood the page cache. */
enum { LONGEST_RANGE = 64 << 20 };

static int by_start(const void *left, const void *right) {
    uintptr_t a = ((const Range *)left)->start, b = ((const Range *)right)->start;
    return (a > b) - (a < b);
}

void request_pages(Range *ranges, size_t count) {
    uintptr_t mask = page_bytes() - 1;
    size_t kept = 0, runs = 0;
    for (size_t i = 0; i < count; i++)
        if (ranges[i].start < ranges[i].end)
            ranges[kept++] = (Range){ranges[i].start & ~mask, (ranges[i].end + mask) & ~mask};
    qsort(ranges, kept, sizeof *ranges, by_start);
    for (size_t i = 0; i < kept;) {
        Range run = ranges[i];
        for (i++; i < kept && ranges[i].start <= run.end; i++)
            if (ranges[i].end > run.end) run.end = ranges[i].end;
        if (run.end - run.start > LONGEST_RANGE) run.end = run.start + LONGEST_RANGE;
        ranges[runs++] = run;
    }
    advise_pages(ranges, runs);
}
