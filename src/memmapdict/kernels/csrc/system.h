/* All that the kernels ask of the operating system. It is in system_posix.c and system_windows.c, and nowhere else. */
#ifndef MEMMAPDICT_SYSTEM_H
#define MEMMAPDICT_SYSTEM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
/* An SRWLOCK and a CONDITION_VARIABLE, spelled out to keep the macros of <windows.h> from the other files. */
typedef struct { void *state; } Mutex;
typedef struct { void *state; } Condition;
typedef unsigned long ThreadSlot;
#define NEW_MUTEX {0}
#define NEW_CONDITION {0}
#else
#include <pthread.h>
typedef pthread_mutex_t Mutex;
typedef pthread_cond_t Condition;
typedef pthread_key_t ThreadSlot;
#define NEW_MUTEX PTHREAD_MUTEX_INITIALIZER
#define NEW_CONDITION PTHREAD_COND_INITIALIZER
#endif

uint64_t clock_ns(void);

/* Threads */

void lock_mutex(Mutex *mutex);
bool try_mutex(Mutex *mutex);
void unlock_mutex(Mutex *mutex);

void await_condition(Condition *condition, Mutex *held);
void wake_one(Condition *condition);
void wake_all(Condition *condition);

/* Run `serve` on a thread that nobody joins, and that takes no signal but those of a fault. False if there is none. */
bool start_thread(void (*serve)(void));

/* Let any thread that has work to do go first. */
void yield_thread(void);

/* Have every forked child call `reset` first. */
void after_fork(void (*reset)(void));

/* A slot holds a pointer for each thread. `release` is given it when the thread ends, unless it is NULL. */
bool create_slot(ThreadSlot *slot, void (*release)(void *value));
void *slot_value(ThreadSlot slot);
bool set_slot(ThreadSlot slot, void *value);

/* Files. A path is as `os.fsencode` gives it. */

typedef intptr_t FileLock;
enum { NO_LOCK = -1 };

/* The exclusive lock that system/lock.py takes on this file; or NO_LOCK if it cannot be had at once. */
FileLock try_file_lock(const char *path);
void release_file_lock(FileLock lock);

/* Python's `st_ino`. Only ReFS, on Windows, has a use for the high half. */
typedef struct {
    uint64_t low, high;
} Inode;

bool has_inode(const char *path, Inode inode);

/* Pages */

typedef struct {
    uintptr_t start, end;
} Range;

size_t page_bytes(void);

/* Start reading these runs of whole pages. It is only advice: where it fails, the copy faults the pages in. */
void advise_pages(const Range *runs, size_t count);

/* Whether this thread read from disk since it last asked. `or_faulted` counts faults too: some file systems (FUSE)
 * report nothing else, but so does a write into fresh space, for which no disk is read.
 *
 * Only Linux counts by thread, and Windows counts only faults, of any kind. A wrong yes costs needless advice. */
bool went_to_disk(bool or_faulted);

#endif
