/* Graph programs: any nodes on any operands with any attributes, and at times damaged text. Fusion must not change
 * whether one is taken. */
#include "tests/fuzz/exercise.h"

#include <stdarg.h>

#define ANY(array) (array)[choose(choices, COUNT_OF(array))]

/* A node, its usual operands, and its attributes. Each ? is a number, a list or a name. */
static const struct {
    const char *name;
    int operands;
    const char *attributes[5];
} nodes[] = {
    {"add", 2, {0}},
    {"mul", 2, {0}},
    {"sub", 2, {0}},
    {"div", 2, {0}},
    {"max", 2, {0}},
    {"pow", 2, {0}},
    {"mod", 2, {0}},
    {"where", 3, {0}},
    {"sin", 1, {0}},
    {"sqrt", 1, {0}},
    {"square", 1, {0}},
    {"sigmoid", 1, {0}},
    {"floor", 1, {0}},
    {"leaky_relu", 1, {"alpha=?"}},
    {"clip", 1, {"min=?", "max=?"}},
    {"cast", 1, {"dtype=bf16"}},
    {"constant", 0, {"values=?", "shape=?"}},
    {"given", 1, {"shape=?"}},
    {"shape", 1, {"start=?", "end=?"}},
    {"size", 1, {"axis=?"}},
    {"reshape", 1, {"shape=[?,?,-1]", "copy_zeros=1"}},
    {"reshape", 1, {"shape=?"}},
    {"squeeze", 1, {"axes=?"}},
    {"unsqueeze", 1, {"axes=?"}},
    {"transpose", 1, {"perm=[0,2,1]"}},
    {"expand", 1, {"shape=[?,1,1,1]"}},
    {"slice", 1, {"starts=?,ends=?", "axes=?", "steps=?"}},
    {"gather", 2, {"axis=?"}},
    {"split", 1, {"axis=?", "sizes=[?,?]"}},
    {"concat", 2, {"axis=?"}},
    {"pad", 1, {"pads=[?,?],axes=-1", "mode=reflect"}},
    {"pad", 1, {"pads=[?,?],axes=?", "mode=circular", "value=?"}},
    {"pixel_shuffle", 1, {"factor=?", "order=dcr"}},
    {"resize", 1, {"sizes=?", "mode=linear", "coordinates=align_corners", "reciprocal=1"}},
    {"resize", 1, {"scales=[?,?]", "coordinates=half_pixel", "rounding=round_prefer_ceil"}},
    {"mean", 1, {"axes=?", "keepdims=0"}},
    {"variance", 1, {"axes=[2,?]", "correction=?"}},
    {"l2_norm", 1, {"axes=?"}},
    {"batch_norm", 5, {0}},
    {"instance_norm", 1, {"epsilon=?"}},
    {"group_norm", 1, {"groups=?"}},
    {"layer_norm", 2, {"axis=?"}},
    {"weight_norm", 2, {"axis=?"}},
    {"conv", 2, {"padding=?", "stride=?", "dilation=?", "padding_mode=reflect", "groups=?"}},
    {"conv", 3, {"auto_pad=same_lower", "stride=?", "padding_end=?"}},
    {"conv_transpose", 2, {"padding=?", "stride=?", "dilation=?", "output_padding=?", "groups=?"}},
    {"avg_pool", 1, {"kernel=?", "stride=?", "padding=?", "ceil_mode=1"}},
    {"max_pool", 1, {"kernel=?", "stride=?", "padding=?", "ceil_mode=1"}},
    {"max_unpool", 2, {"kernel=?", "output_size=?"}},
    {"lstm", 1, {"_,_,_,_,v5,v5", "batch_first=1", "clip=?"}},
};

static const char *const arguments =
    "graph input=2x4x4 weight=4x4x3:const input[1]=1x4x5x6:cl weight[1]=4x4x2x2 weight[2]=4:const weight[3]=16x4:const "
    "output=: given=3,-1,2 program=_ fuse=1";
enum { ARGUMENTS = 6, PROGRAM = 1, FUSE = 2, MOST_STATEMENTS = 24 };

static char text[1 << 13];

__attribute__((format(printf, 1, 2))) static void append(const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(text + strlen(text), sizeof text - strlen(text), format, values);
    va_end(values);
}

static void append_item(struct choices *choices, size_t values, bool mostly_a_name) {
    static const char *const odd[] = {"0.5", "nan", "inf", "-inf", "[]", "[1,2]", "_", "1e300"};
    const size_t kind = choose(choices, 16);
    if (kind == 15) append("%s", ANY(odd));
    else if (mostly_a_name == (kind < 13)) append("v%zu", values - 1 - choose(choices, kind % 2 ? values : 2));
    else append("%lld", (long long)choose_number(choices));
}

static void append_statement(struct choices *choices, size_t values) {
    const size_t node = choose(choices, COUNT_OF(nodes)), form = choose(choices, 256);
    append(form % 16 == 15 ? "_,v%zu=%s(" : "v%zu=%s(", values, nodes[node].name);
    for (int i = 0; i < nodes[node].operands; i++) {
        append_item(choices, values, true);
        append(",");
    }
    for (int i = 0; i < 5 && nodes[node].attributes[i]; i++) {
        if (i > 0 && !(form >> (3 + i) & 1)) continue;
        for (const char *c = nodes[node].attributes[i]; *c; c++)
            if (*c == '?') append_item(choices, values, false);
            else append("%c", *c);
        append(",");
    }
    text[strlen(text) - 1] = ')';
    append("\n");
}

static void use_text(struct problem *problem, bool fuse) {
    REQUIRE(problem_parse(problem, plugin, arguments) == TENON_OK);
    problem->attrs[PROGRAM].values = text;
    problem->attrs[PROGRAM].count = (uint32_t)strlen(text);
    problem->values[FUSE].ints[0] = fuse;
}

static bool is_taken(bool fuse, bool run) {
    static struct problem problem;
    use_text(&problem, fuse);
    const bool taken = succeeded(&problem, problem_infer(&problem));
    if (taken && run && is_small(&problem)) {
        REQUIRE(problem_allocate(&problem, (struct problem_memory){BEFORE_GUARD, .awkward = !fuse}) == TENON_OK);
        exercise(&problem, (struct host){TASKS_REVERSED, 3, .zeroed = false});
    }
    problem_free(&problem);
    return taken;
}

static void infer_unknown_sizes(void) {
    static struct problem problem;
    use_text(&problem, true);
    for (int input = 0; input <= 2; input += 2) {
        struct view *view = &problem.tensors[input]->view;
        view->shape[0] = view->shape[view->ndim - 1] = TENON_UNKNOWN;
    }
    succeeded(&problem, problem_infer(&problem));
    problem_free(&problem);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct choices all = {data, size}, *choices = &all;
    const size_t damage = choose(choices, 8) == 7 ? take_bytes(choices, 3) : 0;
    size_t values = ARGUMENTS;
    snprintf(text, sizeof text, "v0=input(0);v1=weight(0);v2=weight(2);v3=input(1);v4=weight(1);v5=weight(3)\n");
    /* A statement that is refused is dropped, so that programs grow. */
    for (int tries = 0; choices->size > 0 && tries < MOST_STATEMENTS; tries++) {
        const size_t start = strlen(text);
        append_statement(choices, values);
        const size_t end = strlen(text);
        append("output(v%zu)", values);
        const bool taken = is_taken(true, false);
        REQUIRE(taken == is_taken(false, false) || !puts(text));
        text[taken ? end : start] = '\0';
        values += taken;
    }
    append("output(v%zu)", values - 1);
    if (damage) text[(damage >> 8) % strlen(text)] = (char)damage;
    infer_unknown_sizes();
    is_taken(true, true);
    is_taken(false, true);
    return 0;
}
