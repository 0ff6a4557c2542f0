/* The registration table of libtenon_cpu.so. */
#include "plugin/core/machine.h"
#include "plugin/core/op.h"

extern const struct op conv_op, conv_backward_op, conv_transpose_op, conv_transpose_backward_op;
extern const struct op lstm_op, lstm_backward_op;
extern const struct op max_pool_op, max_pool_backward_op, max_unpool_op, max_unpool_backward_op, avg_unpool_op,
    convert_op;
extern const struct op graph_op;

static const TenonOperator *const operators[] = {
    &conv_transpose_op.record, &conv_transpose_backward_op.record,
    &lstm_op.record,           &lstm_backward_op.record,
    &max_pool_op.record,       &max_pool_backward_op.record,
    &max_unpool_op.record,     &max_unpool_backward_op.record,
    &avg_unpool_op.record,     &convert_op.record,
    &graph_op.record,          &conv_op.record,
    &conv_backward_op.record,
};

const char *plugin_target(void) {
    return machine.costs.isa;
}

const TenonPlugin *tenon_get_plugin(uint32_t abi_major, uint32_t abi_minor) {
    static const TenonPlugin plugin = {
        .size = TENON_PLUGIN_SIZE,
        .abi_major = TENON_ABI_MAJOR,
        .abi_minor = TENON_ABI_MINOR,
        .name = "tenon_cpu",
        .version = TENON_VERSION,
        .operators = operators,
        .operator_count = COUNT_OF(operators),
    };
    (void)abi_minor;
    return abi_major == TENON_ABI_MAJOR ? &plugin : NULL;
}
