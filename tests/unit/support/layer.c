#include "tests/unit/support/layer.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

bool layer_set_shapes(struct layer *d) {
    d->x_shape[0] = d->y_shape[0] = d->batch;
    d->x_shape[1] = d->weight_shape[0] = d->groups * d->in_channels;
    d->weight_shape[1] = d->out_channels;
    d->y_shape[1] = d->groups * d->out_channels;
    if (d->ordinary) d->weight_shape[0] = d->y_shape[1], d->weight_shape[1] = d->in_channels;
    for (int a = 0; a < 3; a++) {
        if (a >= d->rank) d->in[a] = d->kernel[a] = 1;
        d->stride[a] += d->stride[a] == 0;
        d->dilation[a] += d->dilation[a] == 0;
        d->x_shape[a + 2] = d->in[a];
        d->weight_shape[a + 2] = d->kernel[a];
        d->y_shape[a + 2] = (d->in[a] - 1) * d->stride[a] + (d->kernel[a] - 1) * d->dilation[a] + 1 - d->padding[a] -
                            d->padding_end[a] + d->output_padding[a];
        const int64_t room = d->in[a] + d->padding[a] + d->padding_end[a] - (d->kernel[a] - 1) * d->dilation[a];
        if (d->ordinary) d->y_shape[a + 2] = room < 1 ? 0 : (room - 1) / d->stride[a] + 1;
        if (d->y_shape[a + 2] < 1) return false;
        const int64_t most = d->mode == REPLICATE ? INT64_MAX : d->in[a] - (d->mode == REFLECT);
        if (d->mode != ZEROS &&
            (d->padding[a] < 0 || d->padding_end[a] < 0 || d->padding[a] > most || d->padding_end[a] > most))
            return false;
    }
    return true;
}

static int64_t random_channels(int64_t most) {
    return one_in(2) ? 16 * random_int(1, most / 16) : random_int(4, most);
}

static void draw_axis(struct layer *d, int a, enum layer_kind kind) {
    static const int64_t longest[] = {400, 40, 12};
    d->in[a] = random_int(1, one_in(4) ? 5 : longest[d->rank - 1]);
    if (kind == LAYER_ODD || one_in(8)) {
        d->kernel[a] = random_int(1, one_in(4) ? 12 : 5);
        d->stride[a] = random_int(1, one_in(8) ? 40 : 4);
        d->dilation[a] = one_in(3) ? random_int(2, one_in(4) ? 50 : 4) : 1;
        d->padding[a] = random_int(-3, 6);
        d->padding_end[a] = random_int(-3, 6);
        d->output_padding[a] = one_in(2) ? random_int(0, 4) : 0;
        return;
    }
    if (d->ordinary || one_in(6)) {
        d->stride[a] = d->ordinary && one_in(4) ? random_int(2, d->rank == 1 ? 8 : 3) : 1;
        d->kernel[a] = one_in(2) ? 3 : random_int(1, d->rank == 1 ? 40 : d->rank == 2 ? 8 : 4);
        d->dilation[a] = one_in(4) ? random_int(2, 6) : 1;
        const int64_t reach = (d->kernel[a] - 1) * d->dilation[a];
        d->padding[a] = one_in(4) ? random_int(0, reach) : reach / 2;
        d->padding_end[a] = one_in(4) ? 0 : reach - d->padding[a];
        return;
    }
    const int64_t s = d->stride[a] = one_in(2) ? 2 : random_int(1, d->rank == 1 ? 10 : 4);
    d->kernel[a] = one_in(3) ? random_int(s, 5 * s) : s * random_int(1, 2);
    d->padding[a] = d->padding_end[a] = one_in(4) ? 0 : (d->kernel[a] - s + 1) / 2;
    d->output_padding[a] = one_in(3) ? random_int(0, s - 1) : 0;
}

struct layer layer_random_as(bool ordinary, enum layer_kind kind, double work) {
    for (;;) {
        struct layer d = {.ordinary = ordinary,
                          .mode = ordinary && one_in(3) ? random_int(REFLECT, CIRCULAR) : ZEROS,
                          .rank = (int)random_int(1, 3),
                          .batch = one_in(2) ? 1 : random_int(2, 9),
                          .groups = one_in(4) ? random_int(2, 3) : 1};
        d.in_channels = kind == LAYER_ODD ? random_int(1, 9) : random_channels(one_in(4) ? 300 : 64);
        d.out_channels =
            kind == LAYER_WIDE ? random_channels(one_in(4) ? 200 : 48) : random_int(1, kind == LAYER_ODD ? 9 : 4);
        if (kind == LAYER_DEPTHWISE) {
            d.groups = random_channels(80);
            d.in_channels = one_in(5) ? 2 : 1;
            d.out_channels = one_in(5) ? 2 : 1;
        }
        for (int a = 0; a < d.rank; a++) draw_axis(&d, a, kind);
        if (!layer_set_shapes(&d)) continue;
        double terms = (double)(d.batch * d.x_shape[1] * d.out_channels), cells = (double)(d.batch * d.y_shape[1]);
        for (int a = 0; a < 3; a++) {
            terms *= (double)((ordinary ? d.y_shape[a + 2] : d.in[a]) * d.kernel[a]);
            cells *= (double)d.y_shape[a + 2];
        }
        if (terms + 60 * (cells + (double)(d.batch * d.x_shape[1] * d.in[0] * d.in[1] * d.in[2]) / 2) <= work) return d;
    }
}

struct layer layer_random(enum layer_kind kind, double work) {
    return layer_random_as(one_in(2), kind, work);
}

struct test_call layer_call(const struct layer *d, bool backward) {
    static const char *const ops[2][2] = {{"conv_transpose", "conv_transpose_backward"}, {"conv", "conv_backward"}};
    static const char *const modes[] = {"zeros", "reflect", "replicate", "circular"};
    const uint32_t rank = d->rank;
    return (struct test_call){.op = ops[d->ordinary][backward],
                              .attrs = {INT_LIST("stride", rank, d->stride), INT_LIST("padding", rank, d->padding),
                                        INT_LIST("padding_end", rank, d->padding_end),
                                        d->ordinary ? STRING("padding_mode", modes[d->mode])
                                                    : INT_LIST("output_padding", rank, d->output_padding),
                                        INT_LIST("dilation", rank, d->dilation), INT_LIST("groups", 1, &d->groups)}};
}

/* The cell of the wide side that a cell of the narrow side meets through `tap`, or -1 if there is none. The narrow side
 * is a convolution's y, and a transposed one's x. */
static int64_t met(const struct layer *d, int64_t cell, int64_t tap) {
    const int64_t *narrow = d->ordinary ? d->y_shape + 2 : d->in, *wide = d->ordinary ? d->in : d->y_shape + 2;
    int64_t other = 0, step = 1;
    for (int a = 2; a >= 0; cell /= narrow[a], tap /= d->kernel[a], step *= wide[a], a--) {
        int64_t at = cell % narrow[a] * d->stride[a] + tap % d->kernel[a] * d->dilation[a] - d->padding[a];
        if (at < 0 || at >= wide[a]) {
            const int64_t edge = at < 0 ? 0 : wide[a] - 1,
                          repeated[] = {-1, 2 * edge - at, edge, (at + wide[a]) % wide[a]};
            at = repeated[d->mode];
        }
        if (at < 0) return -1;
        other += at * step;
    }
    return other;
}

void layer_reference(const struct layer *d, struct layer_values v) {
    const int64_t inputs = d->in[0] * d->in[1] * d->in[2], taps = d->kernel[0] * d->kernel[1] * d->kernel[2];
    const int64_t outputs = d->y_shape[2] * d->y_shape[3] * d->y_shape[4], cells = d->ordinary ? outputs : inputs;
    int64_t *x_cells = (int64_t *)doubles_new(2 * cells), *y_cells = x_cells + cells;
    for (int64_t tap = 0; tap < taps; tap++) {
        int64_t pairs = 0;
        for (int64_t cell = 0; cell < cells; cell++) {
            const int64_t other = met(d, cell, tap);
            x_cells[pairs] = d->ordinary ? other : cell, y_cells[pairs] = d->ordinary ? cell : other;
            pairs += other >= 0;
        }
        for (int64_t plane = 0; plane < d->batch * d->x_shape[1]; plane++) {
            for (int64_t out = 0; out < d->out_channels; out++) {
                const int64_t y_plane = plane / d->in_channels * d->out_channels + out;
                const int64_t w =
                    taps * (d->ordinary ? y_plane % d->y_shape[1] * d->in_channels + plane % d->in_channels
                                        : plane % d->x_shape[1] * d->out_channels + out) +
                    tap;
                for (int64_t i = 0; i < pairs; i++) {
                    const int64_t x = plane * inputs + x_cells[i], y = y_plane * outputs + y_cells[i];
                    if (v.y) v.y[y] += v.x[x] * v.weight[w];
                    if (v.dx) v.dx[x] += v.dy[y] * v.weight[w];
                    if (v.dweight) v.dweight[w] += v.dy[y] * v.x[x];
                }
            }
        }
    }
}

size_t run_on_plan(TenonPlan **plan, const struct test_call *test) {
    const TenonOperator *op = find_operator(test->op);
    TenonArg inputs[] = {tensor_arg(test->inputs[0]), tensor_arg(test->inputs[1])},
             output = tensor_arg(test->outputs[0]);
    const TenonCall call = {TENON_CALL_SIZE, inputs, 2, &output, 1, test->attrs, LAYER_ATTRS};
    TenonNeeds needs = {.size = TENON_NEEDS_SIZE};
    if (!*plan) CU_ASSERT_EQUAL_FATAL(op->create(op, &call, NULL, plan), TENON_OK);
    CU_ASSERT_EQUAL_FATAL(op->query(op, *plan, &call, NULL, &needs), TENON_OK);
    const TenonContext context = {.size = TENON_CONTEXT_SIZE,
                                  .workspace = doubles_new((int64_t)needs.workspace_bytes / 8 + 1),
                                  .workspace_bytes = needs.workspace_bytes};
    CU_ASSERT_EQUAL(op->run(op, *plan, &call, &context), TENON_OK);
    op->query(op, *plan, &call, NULL, &needs);
    return needs.plan_bytes;
}

void poison(struct tensor *tensor) {
    const double values[] = {NAN, INFINITY, -INFINITY};
    tensor_set(tensor, random_int(0, tensor->count - 1), values[random_int(0, 2)]);
}

void layer_print(const struct layer *d, const struct test_call *call) {
    printf("    %s\n    mode %d, groups %" PRId64, call->log, d->mode, d->groups);
    for (int a = 0; a < d->rank; a++)
        printf("; s%" PRId64 " p%" PRId64 ",%" PRId64 " op%" PRId64 " d%" PRId64, d->stride[a], d->padding[a],
               d->padding_end[a], d->output_padding[a], d->dilation[a]);
    printf("\n");
}
