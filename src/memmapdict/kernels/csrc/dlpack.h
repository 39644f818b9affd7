/* As much of the DLPack ABI, major version 1, as tensors.c needs. Through it we read and make torch's tensors without
 * being linked to torch. The layouts are the standard's; the names are ours. */
#ifndef MEMMAPDICT_DLPACK_H
#define MEMMAPDICT_DLPACK_H

#include <stdint.h>

#define EXCHANGE_ATTRIBUTE "__dlpack_c_exchange_api__" /* of the tensors' type */
#define EXCHANGE_CAPSULE "dlpack_exchange_api"

enum { DLPACK_MAJOR = 1, DLPACK_CPU = 1 };
enum { DLPACK_INT, DLPACK_UINT, DLPACK_FLOAT, DLPACK_COMPLEX = 5, DLPACK_BOOL };

typedef struct {
    uint8_t kind, bits;
    uint16_t lanes;
} Element;

typedef struct {
    void *data;
    int32_t device_kind, device_number, dims;
    Element element;
    int64_t *shape, *strides; /* strides count elements; NULL means C order */
    uint64_t offset;          /* in bytes, from `data` */
} Tensor;

typedef struct OwnedTensor OwnedTensor;
struct OwnedTensor {
    uint32_t major, minor;
    void *context;
    void (*release)(OwnedTensor *); /* may be called in any thread, without the GIL */
    uint64_t flags;
    Tensor tensor;
};

/* A library's table of functions. They need the GIL, and return 0, or -1 with an exception set. */
typedef struct {
    uint32_t major, minor;
    void *older_table;
    void (*unused[2])(void);
    int (*adopt)(OwnedTensor *given, void **object); /* takes it over, even on failure */
    int (*describe)(void *object, Tensor *view);     /* valid until Python code next runs; may be NULL */
} Exchange;

#endif
