/* Random convolutions and transposed ones, and the definition that they are checked against. */
#ifndef TENON_TEST_LAYER_H
#define TENON_TEST_LAYER_H

#include "tests/unit/support/support.h"

enum mode { ZEROS, REFLECT, REPLICATE, CIRCULAR };

/* Only the first `rank` entries of the arrays are used. Channels are those of one group. */
struct layer {
    bool ordinary; /* not transposed */
    enum mode mode;
    int rank;
    int64_t batch, groups, in_channels, out_channels;
    int64_t in[3], kernel[3], stride[3], padding[3], padding_end[3], output_padding[3], dilation[3];
    int64_t x_shape[5], weight_shape[5], y_shape[5];
};

enum layer_kind {
    LAYER_ODD,       /* few channels, and any geometry */
    LAYER_WIDE,      /* many channels, and the geometries of real layers */
    LAYER_THIN,      /* many channels in and few out */
    LAYER_DEPTHWISE, /* a channel or two in each group */
    LAYER_KINDS
};

/* One of at most `work` multiplications: transposed, ordinary or, with the last, either. */
struct layer layer_random_as(bool ordinary, enum layer_kind kind, double work);
struct layer layer_random(enum layer_kind kind, double work);

/* Fills in the shapes, taking a zero stride or dilation as 1. Returns false if no output remains. */
bool layer_set_shapes(struct layer *d);

/* A call of the forward or the backward operator, with the geometry in its first six attributes, which point into `d`.
 */
enum { LAYER_ATTRS = 6 };
struct test_call layer_call(const struct layer *d, bool backward);

/* Row-major values. Each of y, dx and dweight that is not NULL has the definition's terms added to it. */
struct layer_values {
    const double *x, *weight, *dy;
    double *y, *dx, *dweight;
};
void layer_reference(const struct layer *d, struct layer_values values);

/* Runs the call's x and weight on a plan, which is made if it is NULL. Returns the bytes that it then holds. */
size_t run_on_plan(TenonPlan **plan, const struct test_call *test);

/* Makes one value a NaN or an infinity. */
void poison(struct tensor *tensor);

void layer_print(const struct layer *d, const struct test_call *call);

#endif
