/* XXH64 with seed 0, from its specification. */
#include "xxh64.h"

#include <string.h>

static const uint64_t PRIME_1 = 0x9E3779B185EBCA87, PRIME_2 = 0xC2B2AE3D27D4EB4F, PRIME_3 = 0x165667B19E3779F9,
                      PRIME_4 = 0x85EBCA77C2B2AE63, PRIME_5 = 0x27D4EB2F165667C5;

enum { LANES = 4, STRIPE_BYTES = LANES * 8 };

static uint64_t rotated(uint64_t value, int bits) { return value << bits | value >> (64 - bits); }
static uint64_t stirred(uint64_t sum, uint64_t word) { return rotated(sum + word * PRIME_2, 31) * PRIME_1; }

static uint64_t little_endian(const char *bytes, size_t size) {
    uint64_t word = 0;
    memcpy(&word, bytes, size);
    return __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? word : __builtin_bswap64(word);
}

static uint64_t hash_of_stripes(const char *bytes, size_t stripes) {
    uint64_t sums[LANES] = {PRIME_1 + PRIME_2, PRIME_2, 0, -PRIME_1};
    for (; stripes--; bytes += STRIPE_BYTES)
        for (int lane = 0; lane < LANES; lane++) sums[lane] = stirred(sums[lane], little_endian(bytes + 8 * lane, 8));
    uint64_t hash = rotated(sums[0], 1) + rotated(sums[1], 7) + rotated(sums[2], 12) + rotated(sums[3], 18);
    for (int lane = 0; lane < LANES; lane++) hash = (hash ^ stirred(0, sums[lane])) * PRIME_1 + PRIME_4;
    return hash;
}

int64_t row_checksum(const char *bytes, size_t size) {
    if (!size) return 0;
    size_t at = size - size % STRIPE_BYTES;
    uint64_t hash = (at ? hash_of_stripes(bytes, size / STRIPE_BYTES) : PRIME_5) + size;
    for (; size - at >= 8; at += 8) hash = rotated(hash ^ stirred(0, little_endian(bytes + at, 8)), 27) * PRIME_1 + PRIME_4;
    for (; size - at >= 4; at += 4) hash = rotated(hash ^ little_endian(bytes + at, 4) * PRIME_1, 23) * PRIME_2 + PRIME_3;
    for (; at < size; at++) hash = rotated(hash ^ little_endian(bytes + at, 1) * PRIME_5, 11) * PRIME_1;
    hash = (hash ^ hash >> 33) * PRIME_2;
    hash = (hash ^ hash >> 29) * PRIME_3;
    return (int64_t)((hash ^ hash >> 32) & INT64_MAX);
}
