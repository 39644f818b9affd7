/* A persistent pool of sleeping threads, safe across fork. */
#ifndef MEMMAPDICT_WORKERS_H
#define MEMMAPDICT_WORKERS_H

/* Run `work(task)` here and on at most `helpers` other threads, and return when all who began are done. It may be
 * that no helper begins (the pool is taken, or its cores are busy), so `work` must take its pieces from a shared
 * queue until that is empty. */
void share_work(void (*work)(void *task), void *task, int helpers);

#endif
