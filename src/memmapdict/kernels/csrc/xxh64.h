/* The checksum of a row, as `checksum` in compression/rows.py has it. */
#ifndef MEMMAPDICT_XXH64_H
#define MEMMAPDICT_XXH64_H

#include <stddef.h>
#include <stdint.h>

int64_t row_checksum(const char *bytes, size_t size);

#endif
