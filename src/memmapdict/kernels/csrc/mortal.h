/* Call `before_store` before each store to a file. A build for tests kills itself at the one that its environment names. */
#ifndef MEMMAPDICT_MORTAL_H
#define MEMMAPDICT_MORTAL_H

#ifdef MEMMAPDICT_MORTAL
#include <signal.h>
#include <stdlib.h>

__attribute__((weak)) long stores_done; /* one for all the files that include this */

static inline void before_store(void) {
    const char *last = getenv("MEMMAPDICT_STORES");
    if (last && stores_done++ == atol(last)) raise(SIGKILL);
}
#else
static inline void before_store(void) {}
#endif

#endif
