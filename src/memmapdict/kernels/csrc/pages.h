/* What we ask of the kernel: the time, whether this thread went to the disk, and pages ahead of need. */
#ifndef MEMMAPDICT_PAGES_H
#define MEMMAPDICT_PAGES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    uintptr_t start, end;
} Range;

uint64_t clock_ns(void);

/* Whether this thread read from disk since it last asked. `or_faulted` counts major faults too: some file systems
 * (FUSE) report nothing else, but so does a write into fresh space, for which no disk is read. */
bool went_to_disk(bool or_faulted);

/* Start reading the pages of these ranges, and no others. Reorders and overwrites `ranges`. */
void request_pages(Range *ranges, size_t count);

#endif
