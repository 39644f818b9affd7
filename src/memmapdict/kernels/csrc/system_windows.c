/* system.h on Windows 10 and later. */
#include "system.h"

#ifdef _WIN32

#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include <process.h>
#include <psapi.h>
#include <stdlib.h>
#include <string.h>

/* A lock here keeps others from reading the bytes that it covers, so it covers one that no file has. */
#define LOCKED_BYTE (UINT64_C(1) << 62)

enum { RUNS_A_CALL = 512 };

_Static_assert(sizeof(Mutex) == sizeof(SRWLOCK) && sizeof(Condition) == sizeof(CONDITION_VARIABLE), "see system.h");

uint64_t clock_ns(void) {
    LARGE_INTEGER now, rate;
    QueryPerformanceCounter(&now);
    QueryPerformanceFrequency(&rate);
    uint64_t ticks = (uint64_t)now.QuadPart, a_second = (uint64_t)rate.QuadPart;
    return ticks / a_second * 1000000000u + ticks % a_second * 1000000000u / a_second;
}

void lock_mutex(Mutex *mutex) { AcquireSRWLockExclusive((SRWLOCK *)mutex); }
bool try_mutex(Mutex *mutex) { return TryAcquireSRWLockExclusive((SRWLOCK *)mutex); }
void unlock_mutex(Mutex *mutex) { ReleaseSRWLockExclusive((SRWLOCK *)mutex); }

void await_condition(Condition *condition, Mutex *held) {
    SleepConditionVariableSRW((CONDITION_VARIABLE *)condition, (SRWLOCK *)held, INFINITE, 0);
}

void wake_one(Condition *condition) { WakeConditionVariable((CONDITION_VARIABLE *)condition); }
void wake_all(Condition *condition) { WakeAllConditionVariable((CONDITION_VARIABLE *)condition); }

static void run_thread(void *serve) { ((void (*)(void))serve)(); }

bool start_thread(void (*serve)(void)) { return _beginthread(run_thread, 0, (void *)serve) != UINTPTR_MAX; }

void yield_thread(void) { SwitchToThread(); }

void after_fork(void (*reset)(void)) { (void)reset; /* there are no forks */ }

bool create_slot(ThreadSlot *slot, void (*release)(void *)) { return (*slot = FlsAlloc(release)) != FLS_OUT_OF_INDEXES; }
void *slot_value(ThreadSlot slot) { return FlsGetValue(slot); }
bool set_slot(ThreadSlot slot, void *value) { return FlsSetValue(slot, value); }

/* Others may go on to read, write, rename and remove the file. */
static HANDLE open_existing(const char *path, DWORD access, DWORD flags) {
    size_t room = strlen(path) + 1;
    wchar_t *wide = malloc(room * sizeof *wide);
    HANDLE file = INVALID_HANDLE_VALUE;
    if (wide && MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, wide, (int)room))
        file = CreateFileW(wide, access, FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE, NULL, OPEN_EXISTING,
                           flags, NULL);
    free(wide);
    return file;
}

static OVERLAPPED locked_byte(void) { return (OVERLAPPED){.Offset = (DWORD)LOCKED_BYTE, .OffsetHigh = LOCKED_BYTE >> 32}; }

FileLock try_file_lock(const char *path) {
    HANDLE file = open_existing(path, GENERIC_READ | GENERIC_WRITE, FILE_FLAG_OPEN_REPARSE_POINT);
    if (file == INVALID_HANDLE_VALUE) return NO_LOCK;
    OVERLAPPED at = locked_byte();
    if (LockFileEx(file, LOCKFILE_EXCLUSIVE_LOCK | LOCKFILE_FAIL_IMMEDIATELY, 0, 1, 0, &at)) return (FileLock)file;
    CloseHandle(file);
    return NO_LOCK;
}

/* Closing alone frees it too, but in the system's own time. */
void release_file_lock(FileLock lock) {
    OVERLAPPED at = locked_byte();
    UnlockFileEx((HANDLE)lock, 0, 1, 0, &at);
    CloseHandle((HANDLE)lock);
}

/* Python 3.11 gives the file's index, of 64 bits. Later ones give its id, of 128, which is the same where it fits. */
bool has_inode(const char *path, Inode inode) {
    HANDLE file = open_existing(path, FILE_READ_ATTRIBUTES, 0);
    if (file == INVALID_HANDLE_VALUE) return false;
    FILE_ID_INFO wide;
    BY_HANDLE_FILE_INFORMATION narrow;
    bool same = inode.high ? GetFileInformationByHandleEx(file, FileIdInfo, &wide, sizeof wide) &&
                                 !memcmp(&wide.FileId, &inode, sizeof inode)
                           : GetFileInformationByHandle(file, &narrow) &&
                                 ((uint64_t)narrow.nFileIndexHigh << 32 | narrow.nFileIndexLow) == inode.low;
    CloseHandle(file);
    return same;
}

size_t page_bytes(void) { return 4096; /* on x86-64 and arm64 alike */ }

void advise_pages(const Range *runs, size_t count) {
    WIN32_MEMORY_RANGE_ENTRY entries[RUNS_A_CALL];
    size_t held = 0;
    for (size_t i = 0; i < count; i++) {
        entries[held++] = (WIN32_MEMORY_RANGE_ENTRY){(void *)runs[i].start, runs[i].end - runs[i].start};
        if (held == RUNS_A_CALL || i + 1 == count) PrefetchVirtualMemory(GetCurrentProcess(), held, entries, 0), held = 0;
    }
}

bool went_to_disk(bool or_faulted) {
    static _Thread_local DWORD faults;
    PROCESS_MEMORY_COUNTERS counters;
    if (!K32GetProcessMemoryInfo(GetCurrentProcess(), &counters, sizeof counters)) return false;
    bool went = or_faulted && counters.PageFaultCount != faults;
    faults = counters.PageFaultCount;
    return went;
}

#endif
