#include "plugin/onednn/convolution.h"

#include "plugin/onednn/kept.h"

#include <string.h>

enum { LAYER, PACKER };

/* oneDNN's dimensions leave out our unit axes. */
struct dimensions {
    dnnl_dims_t x, weights, y, strides, dilations, start, end;
};

static struct dimensions dimensions_of(const struct convolution_shape *s) {
    struct dimensions d = {{1, s->inputs}, {s->outputs, s->inputs}, .y = {1, s->outputs}};
    for (int64_t i = 0, a = 3 - s->rank; a < 3; i++, a++) {
        d.x[2 + i] = s->axes[a].in, d.weights[2 + i] = s->axes[a].kernel, d.y[2 + i] = s->axes[a].out;
        d.strides[i] = s->axes[a].stride, d.dilations[i] = s->axes[a].dilation - 1, d.start[i] = s->axes[a].crop;
        const int64_t whole =
            (s->axes[a].in - 1) * s->axes[a].stride + (s->axes[a].kernel - 1) * s->axes[a].dilation + 1;
        d.end[i] = s->transposed ? whole - s->axes[a].crop - s->axes[a].out : 0;
    }
    return d;
}

static dnnl_status_t describe_layer(dnnl_primitive_desc_t *desc, dnnl_engine_t engine, dnnl_primitive_attr_t attr,
                                    const void *problem) {
    static const dnnl_format_tag_t channels_last[] = {dnnl_acb, dnnl_acdb, dnnl_acdeb};
    const struct convolution_shape *s = problem;
    const struct dimensions d = dimensions_of(s);
    const int ndim = (int)s->rank + 2;
    dnnl_memory_desc_t x = NULL, weights = NULL, bias = NULL, y = NULL;
    dnnl_memory_desc_create_with_tag(&x, ndim, d.x, onednn_dtype(s->dtype), channels_last[s->rank - 1]);
    dnnl_memory_desc_create_with_tag(&weights, ndim, d.weights, onednn_dtype(s->dtype), dnnl_format_tag_any);
    dnnl_memory_desc_create_with_tag(&bias, 1, d.weights, dnnl_f32, dnnl_a);
    dnnl_memory_desc_create_with_tag(&y, ndim, d.y, dnnl_f32, channels_last[s->rank - 1]);
    dnnl_status_t status = dnnl_out_of_memory;
    if (x && weights && bias && y && s->transposed)
        status = dnnl_deconvolution_forward_primitive_desc_create(desc, engine, dnnl_forward_inference,
                                                                  dnnl_deconvolution_direct, x, weights, bias, y,
                                                                  d.strides, d.dilations, d.start, d.end, attr);
    else if (x && weights && bias && y)
        status = dnnl_convolution_forward_primitive_desc_create(desc, engine, dnnl_forward_inference,
                                                                dnnl_convolution_direct, x, weights, bias, y, d.strides,
                                                                d.dilations, d.start, d.end, attr);
    dnnl_memory_desc_destroy(x);
    dnnl_memory_desc_destroy(weights);
    dnnl_memory_desc_destroy(bias);
    dnnl_memory_desc_destroy(y);
    return status;
}

static const_dnnl_memory_desc_t packed_weights(const struct kept *kept) {
    const_dnnl_primitive_desc_t desc = NULL;
    dnnl_primitive_get_primitive_desc(kept->primitives[LAYER], &desc);
    return dnnl_primitive_desc_query_md(desc, dnnl_query_weights_md, 0);
}

static dnnl_status_t describe_packer(dnnl_primitive_desc_t *desc, dnnl_engine_t engine, dnnl_primitive_attr_t attr,
                                     const void *problem) {
    static const dnnl_format_tag_t dense[] = {dnnl_abc, dnnl_abcd, dnnl_abcde};
    const struct kept *kept = problem;
    struct convolution_shape s;
    memcpy(&s, kept->shape, sizeof s);
    dnnl_memory_desc_t from = NULL;
    dnnl_status_t status = dnnl_memory_desc_create_with_tag(&from, (int)s.rank + 2, dimensions_of(&s).weights,
                                                            onednn_dtype(s.dtype), dense[s.rank - 1]);
    if (status == dnnl_success)
        status = dnnl_reorder_primitive_desc_create(desc, from, engine, packed_weights(kept), engine, attr);
    dnnl_memory_desc_destroy(from);
    return status;
}

static bool create(struct kept *kept) {
    struct convolution_shape shape;
    memcpy(&shape, kept->shape, sizeof shape);
    return (kept->primitives[LAYER] = primitive_create(describe_layer, &shape, scratchpad_bytes())) &&
           (kept->primitives[PACKER] = primitive_create(describe_packer, kept, 0));
}

struct convolution *convolution_acquire(const struct convolution_shape *shape) {
    return (struct convolution *)kept_acquire(create, shape, sizeof *shape);
}

void convolution_release(struct convolution *convolution) {
    kept_release((struct kept *)convolution);
}

size_t convolution_pack_bytes(const struct convolution *convolution) {
    return dnnl_memory_desc_get_size(packed_weights((const struct kept *)convolution));
}

bool convolution_pack(const struct convolution *convolution, void *pack, const void *weights) {
    return primitive_run(((const struct kept *)convolution)->primitives[PACKER],
                         &(struct operands){.source = weights, .destination = pack});
}

bool convolution_run(const struct convolution *convolution, const void *x, const void *pack, const float *bias,
                     float *y, float *scratch) {
    return run_in_scratch(scratch, ((const struct kept *)convolution)->primitives[LAYER],
                          (struct operands){x, pack, bias, y, NULL});
}
