/* An operator library with one operator. Build it with
 *   cc -O2 -shared -fPIC -I "$(python -c 'import mgrt; print(mgrt.get_include())')" \
 *      signal.c -o signal.so
 */
#include <math.h>
#include <stddef.h>

#include <mgrt/op.h>

/* Slides the taps along the last axis. */
static const char *correlate(const mgrt_array *output, const mgrt_array *inputs) {
    const float *x = inputs[0].data, *taps = inputs[1].data;
    float *y = output->data;
    const int64_t n = inputs[0].shape[inputs[0].rank - 1], k = inputs[1].size, m = n - k + 1;
    for (int64_t j = 0; j < k; j++)
        if (isnan(taps[j])) return "a tap is NaN";
    for (int64_t i = 0; i < output->size; i++) {
        y[i] = 0;
        for (int64_t j = 0; j < k; j++) y[i] += x[i / m * n + i % m + j] * taps[j];
    }
    return NULL;
}

static const mgrt_op ops[] = {
    {.name = "signal.correlate",
     .signature = "float32[..., n], float32[k] -> float32[..., n - k + 1]",
     .cpu = correlate,
     .onnx_name = "example::Correlate"},
};
MGRT_OP_LIBRARY(ops)
