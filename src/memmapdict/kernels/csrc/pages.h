/* Asking for pages ahead of need. */
#ifndef MEMMAPDICT_PAGES_H
#define MEMMAPDICT_PAGES_H

#include "system.h"

/* Start reading the pages of these ranges, and no others. Reorders and overwrites `ranges`. */
void request_pages(Range *ranges, size_t count);

#endif
