#include "plugin/onednn/matmul.h"

#include "plugin/onednn/kept.h"

#include <string.h>

static const int64_t heights[KEPT_PRIMITIVES] = {128, 32, MATMUL_ROWS};

struct tile_shape {
    const struct matmul_shape *shape;
    int64_t rows;
};

static bool has_isa(dnnl_cpu_isa_t isa) {
    return (dnnl_get_effective_cpu_isa() & isa) == isa;
}

bool matmul_is_native(enum dtype dtype) {
    return has_isa(dtype == DTYPE_BF16 ? dnnl_cpu_isa_avx512_core_bf16 : dnnl_cpu_isa_avx512_core_vnni);
}

double matmul_bf16_advantage(void) {
    return has_isa(dnnl_cpu_isa_avx512_core_amx) ? 2 : 1;
}

static dnnl_format_tag_t packed_format(const struct matmul_shape *shape) {
    static const dnnl_format_tag_t formats[2][4] = {
        {dnnl_BA16a16b4a, dnnl_BA16a32b4a, dnnl_BA16a48b4a, dnnl_BA16a64b4a},
        {dnnl_BA16a16b2a, dnnl_BA16a32b2a, dnnl_BA16a48b2a, dnnl_BA16a64b2a},
    };
    return formats[dtype_bytes(shape->dtype) / 2][shape->panel / 16 - 1];
}

static dnnl_status_t describe(dnnl_primitive_desc_t *desc, dnnl_engine_t engine, dnnl_primitive_attr_t attr,
                              const void *problem) {
    const struct tile_shape *tile = problem;
    const struct matmul_shape *s = tile->shape;
    const int64_t terms = 4 / dtype_bytes(s->dtype);
    const dnnl_data_type_t type = onednn_dtype(s->dtype), sum = s->dtype == DTYPE_U8 ? dnnl_s32 : dnnl_f32;
    dnnl_memory_desc_t a = NULL, b = NULL, bias = NULL, c = NULL;
    dnnl_memory_desc_create_with_strides(&a, 2, (dnnl_dims_t){tile->rows, s->k * terms}, type,
                                         (dnnl_dims_t){s->a_row * terms, 1});
    dnnl_memory_desc_create_with_tag(&b, 2, (dnnl_dims_t){s->k * terms, s->n}, s->dtype == DTYPE_U8 ? dnnl_s8 : type,
                                     packed_format(s));
    dnnl_memory_desc_create_with_tag(&bias, 2, (dnnl_dims_t){1, s->n}, sum, dnnl_ab);
    dnnl_memory_desc_create_with_strides(&c, 2, (dnnl_dims_t){tile->rows, s->n}, sum, (dnnl_dims_t){s->c_row, 1});
    dnnl_status_t status = dnnl_out_of_memory;
    if (a && b && bias && c)
        status = dnnl_matmul_primitive_desc_create(desc, engine, a, b, s->has_bias ? bias : NULL, c, attr);
    dnnl_memory_desc_destroy(a);
    dnnl_memory_desc_destroy(b);
    dnnl_memory_desc_destroy(bias);
    dnnl_memory_desc_destroy(c);
    return status;
}

static bool create(struct kept *kept) {
    struct matmul_shape shape;
    memcpy(&shape, kept->shape, sizeof shape);
    for (size_t i = 0; i < COUNT_OF(heights); i++)
        if (!(kept->primitives[i] =
                  primitive_create(describe, &(struct tile_shape){&shape, heights[i]}, scratchpad_bytes())))
            return false;
    return true;
}

struct matmul *matmul_acquire(const struct matmul_shape *shape) {
    if (shape->panel % 16 != 0 || shape->k % MATMUL_WORDS != 0) return NULL;
    return (struct matmul *)kept_acquire(create, shape, sizeof *shape);
}

void matmul_release(struct matmul *matmul) {
    kept_release((struct kept *)matmul);
}

bool matmul_run(const struct matmul *matmul, const struct matmul_operands *o) {
    const struct kept *kept = (const struct kept *)matmul;
    struct matmul_shape shape;
    memcpy(&shape, kept->shape, sizeof shape);
    const int64_t rows = round_up(o->rows, MATMUL_ROWS);
    int64_t row = 0;
    for (size_t i = 0; i < COUNT_OF(heights); i++)
        for (; row + heights[i] <= rows; row += heights[i])
            if (!run_in_scratch(
                    o->scratch, kept->primitives[i],
                    (struct operands){o->a + row * shape.a_row, o->b, o->bias, o->c + row * shape.c_row, NULL}))
                return false;
    return true;
}
