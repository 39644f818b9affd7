#include "copy.h"

#include <stdint.h>
#include <string.h>

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))

enum {
    LINE = 64,
    SMALL_ROW = 256, /* up to here a call to memcpy is a good part of the cost */
    /* Rows up to a page are prefetched whole, which made those of 784 bytes 40% quicker. Of a larger row only the head
     * is, which starts the page walk and the hardware's own prefetcher. */
    FETCHED_ROW = 4096,
    HEAD_BYTES = 128,
    AHEAD_BYTES = 16384,
    RUNS_AHEAD = 64,
    SHORTEST_STREAM = 512, /* below this, the partial lines at both ends cost more than streaming saves */
};

#ifdef __x86_64__
static bool has_avx, is_later_core;

/* Not by __builtin_cpu_supports: that links zig's whole runtime into a wheel, and its memcpy in place of libc's. */
__attribute__((constructor, target("xsave"))) static void ask_processor(void) {
    enum { SAVES_AVX_REGISTERS = 6 };
    unsigned a, b, c, d;
    has_avx = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_AVX) && (c & bit_OSXSAVE) &&
              (_xgetbv(0) & SAVES_AVX_REGISTERS) == SAVES_AVX_REGISTERS;
    is_later_core = __get_cpuid_count(7, 0, &a, &b, &c, &d) && (c & bit_AVX512VBMI);
}

__attribute__((target("avx"))) static void stream_lines(char *to, const char *from, size_t size) {
    for (size_t at = 0; at < size; at += LINE) {
        __m256i low = _mm256_loadu_si256((const __m256i *)(from + at));
        __m256i high = _mm256_loadu_si256((const __m256i *)(from + at + 32));
        _mm256_stream_si256((__m256i *)(to + at), low);
        _mm256_stream_si256((__m256i *)(to + at + 32), high);
    }
}

void copy_bytes(char *to, const char *from, size_t size, bool stream) {
    if (!stream || size < SHORTEST_STREAM || !has_avx) {
        memcpy(to, from, size);
        return;
    }
    size_t head = -(uintptr_t)to % LINE, tail = (size - head) % LINE;
    if (head) memcpy(to, from, head);
    stream_lines(to + head, from + head, size - head - tail);
    if (tail) memcpy(to + size - tail, from + size - tail, tail);
}

void finish_streaming(void) { _mm_sfence(); }

/* How many small rows to ask for ahead. Later cores can wait for more lines: 64 was 10% quicker than 32 on a recent
 * EPYC, and 4% slower on a Zen 3. */
INLINE size_t rows_ahead(void) { return is_later_core ? 64 : 32; }
#else
/* Arm cores notice a run of whole-line writes and stream it by themselves. */
void copy_bytes(char *to, const char *from, size_t size, bool stream) {
    (void)stream;
    memcpy(to, from, size);
}

void finish_streaming(void) {}

INLINE size_t rows_ahead(void) { return 64; }
#endif

/* Without a call: moves of a constant `width`, of which the last may overlap the one before. */
INLINE void copy_small(char *to, const char *from, size_t size, size_t width) {
    for (size_t at = 0; at + width < size; at += width) {
        memcpy(to + at, from + at, width);
        __asm__("" : "+r"(at)); /* or the compiler makes the loop a call to memcpy again */
    }
    memcpy(to + size - width, from + size - width, width);
}

INLINE void prefetch(const char *row, size_t size) {
    uintptr_t last = (uintptr_t)row + size - 1;
    for (uintptr_t at = (uintptr_t)row; at < last; at += LINE) fetch_line((const void *)at);
    fetch_line((const void *)last);
}

/* The loops below serve both directions; `gathering` is a constant wherever they are inlined. */
INLINE void move_small(char *const *rows, char *packed, size_t step, size_t count, size_t size, size_t width,
                       bool gathering) {
    size_t fetched = size == width && size <= 8 ? 1 : size; /* a number lies in one line, unless it is misaligned */
    size_t ahead = rows_ahead();
    for (size_t i = 0; i < count && i < ahead; i++) prefetch(rows[i], fetched);
    for (size_t i = 0; i < count; i++, packed += step) {
        if (i + ahead < count) prefetch(rows[i + ahead], fetched);
        if (gathering) copy_small(packed, rows[i], size, width);
        else if (rows[i]) copy_small(rows[i], packed, size, width);
    }
}

INLINE void move_large(char *const *rows, char *packed, size_t step, size_t count, size_t size, bool stream,
                       bool gathering) {
    size_t ahead = AHEAD_BYTES / size + 1, fetched = size <= FETCHED_ROW ? size : HEAD_BYTES;
    bool fetch = gathering || !stream;
    for (size_t i = 0; fetch && i < count && i < ahead; i++) prefetch(rows[i], fetched);
    for (size_t i = 0; i < count; i++, packed += step) {
        if (fetch && i + ahead < count) prefetch(rows[i + ahead], fetched);
        if (gathering) copy_bytes(packed, rows[i], size, stream);
        else if (rows[i]) copy_bytes(rows[i], packed, size, stream);
    }
}

/* Some runs are found and asked for, and then copied. For windows of 16 rows that saved a quarter of the time. */
INLINE void move_runs(char *const *rows, char *packed, size_t count, size_t size, bool stream, bool gathering) {
    for (size_t i = 0, end = 0; i < count;) {
        size_t ends[RUNS_AHEAD], found = 0;
        for (size_t asked = 0; end < count && found < RUNS_AHEAD && asked < AHEAD_BYTES; ends[found++] = end) {
            size_t first = end++;
            while (end < count && (uintptr_t)rows[end] == (uintptr_t)rows[end - 1] + size) end++;
            size_t bytes = (end - first) * size, fetched = bytes <= FETCHED_ROW ? bytes : HEAD_BYTES;
            if (gathering || !stream) prefetch(rows[first], fetched);
            asked += bytes;
        }
        for (size_t run = 0; run < found; i = ends[run++]) {
            if (gathering) copy_bytes(packed + i * size, rows[i], (ends[run] - i) * size, stream);
            else if (rows[i]) copy_bytes(rows[i], packed + i * size, (ends[run] - i) * size, stream);
        }
    }
}

INLINE void move(char *const *rows, char *packed, size_t step, size_t count, size_t size, CopyStyle style,
                 bool gathering) {
    bool runs = step && style.run_rows > 4 && style.run_rows * size > LINE;
    if (runs) move_runs(rows, packed, count, size, style.stream, gathering);
    else if (size > SMALL_ROW) move_large(rows, packed, step, count, size, style.stream, gathering);
    else if (size > 32) move_small(rows, packed, step, count, size, 32, gathering);
    else if (size > 16) move_small(rows, packed, step, count, size, 16, gathering);
    else if (size == 16) move_small(rows, packed, step, count, 16, 16, gathering);
    else if (size > 8) move_small(rows, packed, step, count, size, 8, gathering);
    else if (size == 8) move_small(rows, packed, step, count, 8, 8, gathering);
    else if (size > 4) move_small(rows, packed, step, count, size, 4, gathering);
    else if (size == 4) move_small(rows, packed, step, count, 4, 4, gathering);
    else if (size > 1) move_small(rows, packed, step, count, size, 2, gathering);
    else if (size == 1) move_small(rows, packed, step, count, 1, 1, gathering);
    if (style.stream) finish_streaming();
}

void gather_rows(char *out, char *const *rows, size_t count, size_t size, CopyStyle style) {
    move(rows, out, size, count, size, style, true);
}

void scatter_rows(char *const *rows, const char *values, size_t step, size_t count, size_t size, CopyStyle style) {
    move(rows, (char *)values, step, count, size, style, false);
}
