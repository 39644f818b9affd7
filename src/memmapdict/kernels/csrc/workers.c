#include "workers.h"

#include "system.h"

#include <stdatomic.h>

/* A helper's last piece takes less time than sleeping and being woken would, so the caller spins this long first. */
enum { SPIN_NS = 60000 };
/* Waking takes about this long too. So while jobs follow one another within it, helpers stay up for the next. */
enum { LINGER_NS = 150000 };

static struct {
    Mutex lock;
    Condition wake, done;
    void (*work)(void *);
    void *task;
    atomic_int tickets; /* helpers that may still begin */
    atomic_int working; /* helpers that began and are not done */
    int started;
    atomic_bool taken;
    bool busy;      /* the latest job came hard on the one before */
    uint64_t ended; /* when that was done */
} pool = {.lock = NEW_MUTEX, .wake = NEW_CONDITION, .done = NEW_CONDITION};

/* A forked child has none of the threads, and any of them may have held the lock. */
static void forget_workers(void) {
    pool.lock = (Mutex)NEW_MUTEX;
    pool.wake = pool.done = (Condition)NEW_CONDITION;
    pool.tickets = pool.started = 0;
    pool.working = 0;
    pool.taken = false;
}

__attribute__((constructor)) static void watch_forks(void) { after_fork(forget_workers); }

/* Called, and returns, with the lock held. */
static void linger(void) {
    unlock_mutex(&pool.lock);
    for (uint64_t until = clock_ns() + LINGER_NS; clock_ns() < until; yield_thread())
        if (pool.tickets && try_mutex(&pool.lock)) return;
    lock_mutex(&pool.lock);
}

static void serve(void) {
    lock_mutex(&pool.lock);
    for (;;) {
        while (!pool.tickets) {
            if (pool.busy) linger();
            if (!pool.tickets) await_condition(&pool.wake, &pool.lock);
        }
        pool.tickets--;
        pool.working++;
        unlock_mutex(&pool.lock);
        pool.work(pool.task);
        lock_mutex(&pool.lock);
        if (!--pool.working) wake_one(&pool.done);
    }
}

static void await_helpers(void) {
    for (uint64_t until = clock_ns() + SPIN_NS; pool.working && clock_ns() < until;) continue;
    if (!pool.working) return;
    lock_mutex(&pool.lock);
    while (pool.working) await_condition(&pool.done, &pool.lock);
    unlock_mutex(&pool.lock);
}

void share_work(void (*work)(void *), void *task, int helpers) {
    if (helpers < 1 || atomic_exchange(&pool.taken, true)) {
        work(task);
        return;
    }
    while (pool.started < helpers && start_thread(serve)) pool.started++;
    lock_mutex(&pool.lock);
    pool.work = work;
    pool.task = task;
    pool.busy = clock_ns() - pool.ended < LINGER_NS;
    pool.tickets = helpers;
    unlock_mutex(&pool.lock);
    if (helpers >= pool.started) wake_all(&pool.wake);
    else for (int i = 0; i < helpers; i++) wake_one(&pool.wake);

    work(task);

    lock_mutex(&pool.lock);
    pool.tickets = 0;
    unlock_mutex(&pool.lock);
    if (pool.working) await_helpers();
    pool.ended = clock_ns();
    pool.taken = false;
}
