/* Operator libraries for mgrt, in C, C++ or Cython. A library links nothing of mgrt's.
 * docs/extending.md has an example. */
#ifndef MGRT_OP_H
#define MGRT_OP_H

#include <stdint.h>

#define MGRT_OP_VERSION 1

/* Row-major without gaps, of the dtype that the signature gives, and aligned for that dtype. */
typedef struct {
    void *data;
    const int64_t *shape;
    int64_t rank;
    int64_t size; /* its number of elements, which may be 0 */
} mgrt_array;

/* A kernel fills `output`, which overlaps no input. It may run on any thread, on several at once,
 * and without the GIL. It returns NULL, or a message that lasts for ever, such as a literal. */
typedef const char *(*mgrt_cpu_kernel)(const mgrt_array *output, const mgrt_array *inputs);

/* A host function that queues its work on `stream`, a cudaStream_t of `device`. */
typedef const char *(*mgrt_cuda_kernel)(const mgrt_array *output, const mgrt_array *inputs,
                                        int device, void *stream);

typedef struct {
    const char *name;
    const char *signature; /* the shape rule, as in "float32[..., n], int64[k] -> float32[n + k]" */
    mgrt_cpu_kernel cpu;
    /* The rest may be NULL. */
    mgrt_cuda_kernel cuda;
    const char *onnx_name; /* "domain::OpType" */
} mgrt_op;

typedef struct {
    int64_t version; /* MGRT_OP_VERSION; the first field in every version */
    int64_t count;
    const mgrt_op *ops;
} mgrt_op_table;

#ifdef __cplusplus
#define MGRT_EXPORT extern "C" __attribute__((visibility("default")))
#else
#define MGRT_EXPORT __attribute__((visibility("default")))
#endif

/* Defines the one function that mgrt looks for, from an array of mgrt_op. */
#define MGRT_OP_LIBRARY(ops)                                                                   \
    MGRT_EXPORT const mgrt_op_table *mgrt_op_library(void) {                                   \
        static const mgrt_op_table table = {MGRT_OP_VERSION, sizeof(ops) / sizeof(*ops), ops}; \
        return &table;                                                                         \
    }

#endif
