/* system.h on Linux and macOS. */
#include "system.h"

#ifndef _WIN32

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#ifdef __APPLE__
#include <libproc.h>
#endif

/* Linux cuts a request short at the device's read-ahead or its largest transfer, seldom less than this. */
enum { REQUEST_BYTES = 128 << 10 };

uint64_t clock_ns(void) {
#ifdef __APPLE__
    return clock_gettime_nsec_np(CLOCK_UPTIME_RAW); /* its CLOCK_MONOTONIC goes by whole microseconds */
#else
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000u + (uint64_t)now.tv_nsec;
#endif
}

void lock_mutex(Mutex *mutex) { pthread_mutex_lock(mutex); }
bool try_mutex(Mutex *mutex) { return !pthread_mutex_trylock(mutex); }
void unlock_mutex(Mutex *mutex) { pthread_mutex_unlock(mutex); }

void await_condition(Condition *condition, Mutex *held) { pthread_cond_wait(condition, held); }
void wake_one(Condition *condition) { pthread_cond_signal(condition); }
void wake_all(Condition *condition) { pthread_cond_broadcast(condition); }

static void *run_thread(void *serve) {
    ((void (*)(void))serve)();
    return NULL;
}

/* Signals are for Python's threads. Those of a fault stay open, so that faulthandler can still report one. */
bool start_thread(void (*serve)(void)) {
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGSEGV);
    pthread_t thread;
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    bool started = !pthread_create(&thread, NULL, run_thread, (void *)serve);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!started) return false;
#ifdef __linux__
    pthread_setname_np(thread, "memmapdict");
#endif
    pthread_detach(thread);
    return true;
}

void yield_thread(void) { sched_yield(); }

void after_fork(void (*reset)(void)) { pthread_atfork(NULL, NULL, reset); }

bool create_slot(ThreadSlot *slot, void (*release)(void *)) { return !pthread_key_create(slot, release); }
void *slot_value(ThreadSlot slot) { return pthread_getspecific(slot); }
bool set_slot(ThreadSlot slot, void *value) { return !pthread_setspecific(slot, value); }

FileLock try_file_lock(const char *path) {
    int fd = open(path, O_RDWR | O_NOFOLLOW | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0) return NO_LOCK;
    return flock(fd, LOCK_EX | LOCK_NB) < 0 ? (close(fd), NO_LOCK) : fd;
}

void release_file_lock(FileLock lock) {
    flock((int)lock, LOCK_UN);
    close((int)lock);
}

bool has_inode(const char *path, Inode inode) {
    struct stat found;
    return !stat(path, &found) && found.st_ino == inode.low && !inode.high;
}

size_t page_bytes(void) { return (size_t)sysconf(_SC_PAGESIZE); }

void advise_pages(const Range *runs, size_t count) {
    for (const Range *run = runs; run < runs + count; run++)
        for (uintptr_t at = run->start; at < run->end; at += REQUEST_BYTES)
            madvise((void *)at, run->end - at < REQUEST_BYTES ? run->end - at : REQUEST_BYTES, MADV_WILLNEED);
}

typedef struct {
    uint64_t reads, faults;
} DiskUse;

static bool count_disk_use(DiskUse *use) {
#ifdef __APPLE__
    struct rusage_info_v2 usage; /* its `ru_inblock` leaves out what is read into mapped pages */
    if (proc_pid_rusage(getpid(), RUSAGE_INFO_V2, (rusage_info_t *)&usage)) return false;
    *use = (DiskUse){usage.ri_diskio_bytesread, usage.ri_pageins};
#else
    struct rusage usage;
    if (getrusage(RUSAGE_THREAD, &usage)) return false;
    *use = (DiskUse){(uint64_t)usage.ru_inblock, (uint64_t)usage.ru_majflt};
#endif
    return true;
}

bool went_to_disk(bool or_faulted) {
    static _Thread_local DiskUse last;
    DiskUse before = last;
    return count_disk_use(&last) && (last.reads != before.reads || (or_faulted && last.faults != before.faults));
}

#endif
