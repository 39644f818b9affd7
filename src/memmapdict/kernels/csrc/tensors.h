/* Reading and making torch's tensors, through the DLPack table of their type. All of it needs the GIL. */
#ifndef MEMMAPDICT_TENSORS_H
#define MEMMAPDICT_TENSORS_H

#include "buffers.h"
#include "dlpack.h"

/* Whether the program has imported a torch that has such a table. torch 2.9 has none. */
bool has_torch(void);

/* Exactly a `torch.Tensor`, of such a torch: a subclass may keep its values anywhere. */
bool is_tensor(PyObject *object);

/* The memory of a CPU tensor that has elements and holds them in C order. Else NULL, with no exception set. */
char *tensor_memory(PyObject *tensor, Tensor *view);

/* The same for a user's tensor: NULL also if its storage lacks that memory, or if its values are the negatives or
 * conjugates of what that holds. An exception may then be set. */
char *tensor_values(PyObject *tensor, Tensor *view);

size_t tensor_bytes(const Tensor *view);

/* A tensor of the two shapes end to end, which has `bytes` of memory at `*memory`. */
PyObject *new_tensor(Element element, const Shape *batch, const int64_t *row, size_t row_dims, size_t bytes,
                     void **memory);

/* A new reference to the dict inside exactly a `TensorDict`. Else NULL, with no exception set. */
PyObject *tensordict_entries(PyObject *object);

#endif
