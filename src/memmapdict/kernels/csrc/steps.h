/* Linking new steps into their episodes, for `Appender` to call. steps.py has the contract.
 *
 * These need the GIL, and from `plan_steps` on the writers' lock. They give up neither. */
#ifndef MEMMAPDICT_STEPS_H
#define MEMMAPDICT_STEPS_H

#include "format.h"

typedef struct StepLinker StepLinker;

/* A leaf's new rows. `step` is the size of a row, or 0 if they all get the same one. */
typedef struct {
    const char *data;
    size_t step;
    Py_buffer view;
} Rows;

/* Some steps, and their linker. `columns` are those that it reads, in its own order. */
typedef struct {
    StepLinker *linker;
    Py_buffer envs;
    size_t count, held;
    int watch;
    Rows *columns, few[FEW_LEAVES];
} Steps;

/* From `(linker, columns, envs, watch)`. Whatever the outcome, call `release_steps` after it. */
int borrow_steps(Steps *steps, PyObject *tuple);
void release_steps(Steps *steps);

/* Why `plan_steps` cannot go on. */
enum { STEPS_READY, STEPS_MANY_CUTS, STEPS_NOT_TAKEN_OVER, STEPS_LIKE_RESET, STEPS_FEW_TAILS };

/* Changes nothing. Returns one of the above, or -1 with an exception set. */
int plan_steps(const Steps *steps, int64_t first, int64_t start);

/* After a plan that is ready: between the ring's begin and its commit, and after the commit. */
void write_steps(const Steps *steps);
void settle_steps(StepLinker *linker);

#endif
