/* Convolution by its definition, behind the engine's interface, for a tree that has no engine. */
#ifndef TENON_GRAPH_PLAIN_ENGINE_H
#define TENON_GRAPH_PLAIN_ENGINE_H

#include "plugin/tile/box.h"
#include "plugin/tile/copy.h"

#include <math.h>

enum padding_mode { PAD_ZEROS, PAD_REFLECT, PAD_REPLICATE, PAD_CIRCULAR };
struct axis {
    int64_t in, out, kernel, stride, dilation, pad;
};
struct geometry {
    bool transposed;
    enum padding_mode padding_mode;
    int rank;
    int64_t batch, groups, in_channels, out_channels;
    struct axis axes[3];
};
enum activation_kind {
    ACTIVATION_NONE,
    ACTIVATION_RELU,
    ACTIVATION_LEAKY_RELU,
    ACTIVATION_BOUNDED_RELU,
    ACTIVATION_SIGMOID,
    ACTIVATION_TANH,
    ACTIVATION_GELU,
    ACTIVATION_ELU,
    ACTIVATION_SILU
};
struct activation {
    enum activation_kind kind;
    float alpha;
};
struct tile_hook {
    void (*call)(void *closure, const struct box *box, const struct stage *stage, int64_t tile);
    void *closure;
};
struct problem {
    struct geometry g;
    struct view x, weight, residual, y, bias;
    struct activation input_activation, activation;
    struct tile_hook load, finish;
    bool fixed_tiles, constant;
    int64_t weight_key;
};
struct conv_plan {
    const char *name;
    int64_t tiles, workers;
    size_t shared_bytes, worker_bytes;
};

static inline int64_t kernel_reach(const struct axis *axis) {
    return (axis->kernel - 1) * axis->dilation;
}
static inline bool conv_repays_hash(const struct problem *p, const struct conv_plan *plan) {
    return p && plan;
}

static inline void conv_schedule(const struct problem *p, int64_t workers, struct conv_plan *plan) {
    (void)workers;
    *plan = (struct conv_plan){
        "plain", 1, 1, 4 * (view_elements(&p->x) + view_elements(&p->weight) + view_elements(&p->y) + p->y.shape[1]),
        0};
}

static inline float plain_activate(float x, struct activation a) {
    switch (a.kind) {
    case ACTIVATION_RELU: return x < 0 ? 0 : x;
    case ACTIVATION_LEAKY_RELU: return x < 0 ? x * a.alpha : x;
    case ACTIVATION_BOUNDED_RELU: return x < 0 ? 0 : x > a.alpha ? a.alpha : x;
    case ACTIVATION_SIGMOID: return 1 / (1 + expf(-x));
    case ACTIVATION_TANH: return tanhf(x);
    case ACTIVATION_GELU: return x * erfcf(-x * 0.70710678F) / 2;
    case ACTIVATION_ELU: return x > 0 ? x : a.alpha * expm1f(x);
    case ACTIVATION_SILU: return x / (1 + expf(-x));
    default: return x;
    }
}

static inline int64_t plain_input(const struct geometry *g, const struct axis *a, int64_t o, int64_t t) {
    int64_t i = g->transposed ? o + a->pad - t * a->dilation : o * a->stride + t * a->dilation - a->pad;
    if (g->transposed) i = i % a->stride ? -1 : i / a->stride;
    if (g->padding_mode == PAD_REFLECT) i = i < 0 ? -i : i >= a->in ? 2 * a->in - 2 - i : i;
    if (g->padding_mode == PAD_REPLICATE) i = clamp64(i, 0, a->in - 1);
    if (g->padding_mode == PAD_CIRCULAR) i = (i + a->in) % a->in;
    return i < a->in ? i : -1;
}

static inline struct box plain_box(const struct view *v) {
    return (struct box){{0}, {v->shape[0], v->shape[1], v->shape[2], v->shape[3], v->shape[4]}, UNIT_STEPS};
}

static inline bool conv_run(struct call *call, const struct problem *p, const struct conv_plan *plan, char *shared) {
    const struct geometry *g = &p->g;
    const struct box xb = plain_box(&p->x), wb = plain_box(&p->weight), yb = plain_box(&p->y);
    const struct stage x = stage_by_pixel((float *)shared, &xb, xb.count[1]),
                       w = stage_by_pixel(x.data + view_elements(&p->x), &wb, wb.count[1]),
                       y = stage_by_pixel(w.data + view_elements(&p->weight), &yb, yb.count[1]);
    float *bias = y.data + view_elements(&p->y);
    if (p->load.call) p->load.call(p->load.closure, &xb, &x, 0);
    else stage_load(&x, &p->x, &xb);
    stage_load(&w, &p->weight, &wb);
    if (p->residual.present) stage_load(&y, &p->residual, &yb);
    if (p->bias.present) {
        const struct view to = view_dense(bias, DTYPE_F32, 1, p->bias.shape);
        copy_view(&to, &p->bias);
    }
    for (int64_t i = 0; i < view_elements(&p->x); i++) x.data[i] = plain_activate(x.data[i], p->input_activation);
    for (int64_t cell = 0; cell < view_elements(&p->y); cell++) {
        const int64_t c = cell % yb.count[1], group = c / g->out_channels, pixel = cell / yb.count[1];
        double sum = (p->bias.present ? bias[c] : 0) + (p->residual.present ? (double)y.data[cell] : 0);
        for (int64_t tap = 0; tap < wb.count[2] * wb.count[3] * wb.count[4]; tap++) {
            int64_t o = pixel, t = tap, at = group * g->in_channels, i = 0;
            for (int a = 2; a >= 0 && i >= 0; o /= g->axes[a].out, t /= g->axes[a--].kernel)
                at += (i = plain_input(g, &g->axes[a], o % g->axes[a].out, t % g->axes[a].kernel)) * x.stride[2 + a];
            const float *taps =
                w.data + tap * wb.count[1] +
                (g->transposed ? group * g->in_channels * w.stride[0] + c % g->out_channels : c * w.stride[0]);
            for (int64_t k = 0; i >= 0 && k < g->in_channels; k++)
                sum += (double)x.data[at + o * x.stride[0] + k] * taps[k * (g->transposed ? w.stride[0] : 1)];
        }
        y.data[cell] = plain_activate((float)sum, p->activation);
    }
    stage_store(&y, &p->y, &yb);
    const struct stage done = stage_in_place(&p->y, &yb);
    if (p->finish.call) p->finish.call(p->finish.closure, &yb, &done, 0);
    return call && plan;
}

#endif
