#include "workers.h"

#include "pages.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>

/* A helper's last piece takes less time than sleeping and being woken would, so the caller spins this long first. */
enum { SPIN_NS = 60000 };
/* Waking takes about this long too. So while jobs follow one another within it, helpers stay up for the next. */
enum { LINGER_NS = 150000 };

static struct {
    pthread_mutex_t lock;
    pthread_cond_t wake, done;
    void (*work)(void *);
    void *task;
    atomic_int tickets; /* helpers that may still begin */
    atomic_int working; /* helpers that began and are not done */
    int started;
    atomic_bool taken;
    bool busy;      /* the latest job came hard on the one before */
    uint64_t ended; /* when that was done */
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER, .done = PTHREAD_COND_INITIALIZER};

/* A forked child has none of the threads, and any of them may have held the lock. */
static void forget_workers(void) {
    pthread_mutex_init(&pool.lock, NULL);
    pthread_cond_init(&pool.wake, NULL);
    pthread_cond_init(&pool.done, NULL);
    pool.tickets = pool.started = 0;
    pool.working = 0;
    pool.taken = false;
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_workers); }

/* Called, and returns, with the lock held. Yielding lets any thread that has work to do go first. */
static void linger(void) {
    pthread_mutex_unlock(&pool.lock);
    for (uint64_t until = clock_ns() + LINGER_NS; clock_ns() < until; sched_yield())
        if (pool.tickets && !pthread_mutex_trylock(&pool.lock)) return;
    pthread_mutex_lock(&pool.lock);
}

static void *serve(void *unused) {
    pthread_mutex_lock(&pool.lock);
    for (;;) {
        while (!pool.tickets) {
            if (pool.busy) linger();
            if (!pool.tickets) pthread_cond_wait(&pool.wake, &pool.lock);
        }
        pool.tickets--;
        pool.working++;
        pthread_mutex_unlock(&pool.lock);
        pool.work(pool.task);
        pthread_mutex_lock(&pool.lock);
        if (!--pool.working) pthread_cond_signal(&pool.done);
    }
    return unused;
}

/* Signals are for Python's threads. Those of a fault stay open, so that faulthandler can still report one. */
static void start_workers(int count) {
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    for (pthread_t thread; pool.started < count && !pthread_create(&thread, NULL, serve, NULL); pool.started++) {
#ifdef __linux__
        pthread_setname_np(thread, "memmapdict");
#endif
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void await_helpers(void) {
    for (uint64_t until = clock_ns() + SPIN_NS; pool.working && clock_ns() < until;) continue;
    if (!pool.working) return;
    pthread_mutex_lock(&pool.lock);
    while (pool.working) pthread_cond_wait(&pool.done, &pool.lock);
    pthread_mutex_unlock(&pool.lock);
}

void share_work(void (*work)(void *), void *task, int helpers) {
    if (helpers < 1 || atomic_exchange(&pool.taken, true)) {
        work(task);
        return;
    }
    if (pool.started < helpers) start_workers(helpers);
    pthread_mutex_lock(&pool.lock);
    pool.work = work;
    pool.task = task;
    pool.busy = clock_ns() - pool.ended < LINGER_NS;
    pool.tickets = helpers;
    pthread_mutex_unlock(&pool.lock);
    if (helpers >= pool.started) pthread_cond_broadcast(&pool.wake);
    else for (int i = 0; i < helpers; i++) pthread_cond_signal(&pool.wake);

    work(task);

    pthread_mutex_lock(&pool.lock);
    pool.tickets = 0;
    pthread_mutex_unlock(&pool.lock);
    if (pool.working) await_helpers();
    pool.ended = clock_ns();
    pool.taken = false;
}
