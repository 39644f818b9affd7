/* Linking new steps into their episodes, for other C to call. steps.py has the contract.
 *
 * These need the GIL and the writers' lock, and give up neither. */
#ifndef MEMMAPDICT_STEPS_H
#define MEMMAPDICT_STEPS_H

#include "buffers.h"

typedef struct StepLinker StepLinker;

/* A leaf's new rows. `step` is the size of a row, or 0 if they all get the same one. */
typedef struct {
    const char *data;
    size_t step;
} Rows;

/* Why `plan_steps` cannot go on. */
enum { STEPS_READY, STEPS_MANY_CUTS, STEPS_NOT_TAKEN_OVER, STEPS_LIKE_RESET, STEPS_FEW_TAILS };

/* The object as a linker that reads columns with rows of these sizes, or NULL with an exception set. */
StepLinker *as_linker(PyObject *object, const size_t *row_bytes, size_t columns);

/* Changes nothing. `envs` are int64. Returns one of the above, or -1 with an exception set. */
int plan_steps(StepLinker *linker, const Rows *columns, Rows envs, size_t count, int64_t first, int64_t start, bool watch);

/* After a plan that is ready: between the ring's begin and its commit, and after the commit. */
void write_steps(StepLinker *linker, const Rows *columns);
void settle_steps(StepLinker *linker);

#endif
