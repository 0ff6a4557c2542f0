/* Chains: maps that run one after the other on a block of rows while it is in L1. */
#include "plugin/ops/graph/schedule.h"
#include "plugin/tile/copy.h"

#include <stdlib.h>
#include <string.h>

enum {
    /* Each step adds its own block, and all of its operands but one may be leaves. */
    MAX_BLOCKS = MAX_CHAIN_STEPS * MAX_MAP_OPERANDS + 2,
    ROW_UNIT = 16,       /* floats: the widest vector */
    BLOCK_FLOATS = 1024, /* at most; a few blocks and the streams that feed them fit in L1 */
    STACK_FLOATS = 6144,
    TRANSPOSED_COLUMNS = 32
};
_Static_assert(MAX_BLOCKS *ROW_UNIT <= STACK_FLOATS, "each block needs room for a vector");

/* ---- Compiling ---- */

struct compiler {
    struct schedule *s;
    struct chain *chain;
    struct node *root, *done;
    struct vector_step steps[MAX_CHAIN_STEPS];
    struct leaf leaves[MAX_BLOCKS];
};

static int add_leaf(struct compiler *c, const struct node *node) {
    struct chain *chain = c->chain;
    struct leaf *leaf = &c->leaves[chain->block_count];
    leaf->view = &node->view;
    broadcast_strides(leaf->view, chain->ndim, leaf->stride);
    if (!chain->principal || view_elements(leaf->view) > view_elements(chain->principal)) chain->principal = leaf->view;
    step_reads(c->s, node);
    return chain->block_count++;
}

static int compile(struct compiler *c, struct node *node);

static int add_operand(struct compiler *c, struct node *node, struct vector_step *step) {
    const int block = compile(c, node);
    if (node->uses == 1 && !c->leaves[block].view) step->to = block;
    return block;
}

static bool is_private_norm(const struct node *node) {
    return is_map(node, MAP_NORMALIZE) && node->inlined && node->uses == 1;
}

static int add_step(struct compiler *c, const struct node *node) {
    const struct node *norm = is_map(node, MAP_NORMALIZE) ? node : NULL;
    struct vector_step step = {norm ? VECTOR_COPY : node->is.map.op, .alpha = (float)node->is.map.alpha,
                               (float)node->is.map.beta};
    const int count = norm ? 1 : node->operand_count;
    const int swapped = step.op == VECTOR_ADD && is_private_norm(node->operands[1]);
    if (!norm && can_be_normalized(step.op) && is_private_norm(node->operands[swapped])) norm = node->operands[swapped];
    step.normalized = norm;
    for (int i = 0; i < count; i++)
        step.from[i] = add_operand(c, i == 0 && norm ? norm->operands[0] : node->operands[i ^ swapped], &step);
    for (int i = 0; norm && i < 3; i++) step.norm[i] = add_operand(c, norm->operands[1 + i], &step);
    if (!step.to) c->leaves[step.to = c->chain->block_count++].view = NULL;
    c->steps[c->chain->step_count++] = step;
    return step.to;
}

/* Returns the block that holds the node. */
static int compile(struct compiler *c, struct node *node) {
    if (node->compiled.chain == c->chain) return node->compiled.block;
    int block;
    if (node == c->done) block = add_leaf(c, c->root);
    else if (node->inlined || (node->kind == NODE_MAP && node == c->s->last_step->node)) block = add_step(c, node);
    else block = add_leaf(c, node);
    node->compiled.chain = c->chain;
    return node->compiled.block = block;
}

const struct chain *chain_compile(struct schedule *s, struct node *node, struct node *done) {
    struct compiler c;
    struct chain *chain = c.chain = NEW(s->g, struct chain, 1);
    if (!chain) return NULL;
    c.s = s, c.root = node, c.done = done;
    c.leaves[0].view = NULL;
    *chain = (struct chain){.ndim = node->ndim, .block_count = 1};
    compile(&c, node);
    if (chain->step_count) c.steps[chain->step_count - 1].to = 0;
    chain->steps = NEW(s->g, struct vector_step, chain->step_count);
    chain->leaves = NEW(s->g, struct leaf, chain->block_count);
    if (!chain->leaves) return NULL;
    memcpy(chain->steps, c.steps, chain->step_count * sizeof *c.steps);
    memcpy(chain->leaves, c.leaves, chain->block_count * sizeof *c.leaves);
    return chain;
}

/* ---- Running ---- */

/* A block's tensor along the axes of a walk, of which the first two are its columns and rows. */
struct cursor {
    char *data;
    const struct view *view;      /* for the dtype; NULL for an intermediate */
    int64_t step[TENON_MAX_RANK]; /* in bytes */
    enum { IN_PLACE, SPREAD, COPIED, REPEATED, INTERMEDIATE } route;
    const char *held; /* REPEATED: the row that its block holds */
};

struct walk {
    int rank, count;
    int64_t joined_floats; /* If not 0, a block's rows are computed as one, which is at most this long. */
    int64_t size[TENON_MAX_RANK];
    struct cursor *cursors;
};

/* Takes the destination's axes from the innermost, and merges those that every tensor steps through evenly. */
static void start_walk(struct walk *walk, const struct chain *chain, const struct region *region,
                       const struct view *to) {
    int order[TENON_MAX_RANK];
    order_axes(to, order);
    walk->cursors[0].view = to;
    walk->cursors[0].data = to->data;
    for (int b = 1; b < walk->count; b++) {
        struct cursor *cursor = &walk->cursors[b];
        cursor->view = chain->leaves[b].view;
        cursor->data = cursor->view ? cursor->view->data : NULL;
        for (int d = 0; cursor->view && d < to->ndim; d++)
            cursor->data += region->start[d] * chain->leaves[b].stride[d] * cursor->view->item;
    }
    for (int i = 0; i < to->ndim; i++) {
        const int d = order[i], a = walk->rank;
        if (to->shape[d] == 1) continue;
        bool merges = a > 0;
        for (int b = 0; b < walk->count; b++) {
            struct cursor *cursor = &walk->cursors[b];
            if (!cursor->view) continue;
            cursor->step[a] = (b ? chain->leaves[b].stride[d] * region->step[d] : to->stride[d]) * cursor->view->item;
            merges = merges && cursor->step[a] == cursor->step[a - 1] * walk->size[a - 1];
        }
        if (merges) walk->size[a - 1] *= to->shape[d];
        else walk->size[walk->rank++] = to->shape[d];
    }
    for (; walk->rank <= ROWS; walk->size[walk->rank++] = 1)
        for (int b = 0; b < walk->count; b++) walk->cursors[b].step[walk->rank] = walk->rank ? 0 : sizeof(float);
}

static void swap(int64_t *a, int64_t *b) {
    const int64_t kept = *a;
    *a = *b;
    *b = kept;
}

/* If a tensor is densest along another axis than the columns, makes that the rows, so that it is transposed in whole
 * vectors. Returns whether one is. */
static bool choose_rows(struct walk *walk) {
    for (const struct cursor *cursor = walk->cursors; cursor < walk->cursors + walk->count; cursor++) {
        for (int a = ROWS; cursor->route == COPIED && a < walk->rank; a++) {
            if (cursor->step[a] != cursor->view->item || llabs(cursor->step[COLUMNS]) <= cursor->view->item) continue;
            swap(&walk->size[a], &walk->size[ROWS]);
            for (struct cursor *each = walk->cursors; each < walk->cursors + walk->count; each++)
                if (each->view) swap(&each->step[a], &each->step[ROWS]);
            return true;
        }
    }
    return false;
}

static void copy_block(struct block block, const struct cursor *cursor, char *data, int64_t rows, int64_t columns,
                       bool load) {
    const struct view near = {(char *)block.data, .dtype = DTYPE_F32, .item = sizeof(float)};
    const struct view far = {data, .dtype = cursor->view->dtype, .item = cursor->view->item};
    struct copy copy = load ? copy_between(&near, &far) : copy_between(&far, &near);
    const int64_t sizes[] = {columns, rows}, steps[] = {sizeof(float), block.pitch * (int64_t)sizeof(float)};
    for (; copy.rank <= ROWS; copy.rank++) {
        const int a = copy.rank;
        copy.axes[a] =
            (struct copy_axis){sizes[a], load ? steps[a] : cursor->step[a], load ? cursor->step[a] : steps[a], 0};
    }
    copy_here(&copy);
}

/* One block of rows, whose first cell is at `index`. `blocks` already point at the stack where they are not in place.
 */
static void run_block(const struct chain *chain, const struct walk *walk, const int64_t *index, struct block *blocks,
                      int64_t rows, int64_t columns) {
    const struct chain_kernels *kernels = chain_kernels();
    char *destination = NULL;
    for (int b = 0; b < walk->count; b++) {
        struct cursor *cursor = &walk->cursors[b];
        if (cursor->route == INTERMEDIATE) continue;
        char *data = cursor->data;
        for (int a = 0; a < walk->rank; a++) data += index[a] * cursor->step[a];
        const struct block in_place = {(float *)data, cursor->step[ROWS] / (int64_t)sizeof(float)};
        const int64_t distinct_rows = cursor->step[ROWS] ? rows : 1;
        if (cursor->route == IN_PLACE) blocks[b] = in_place;
        else if (b == 0) destination = data;
        else if (cursor->route == SPREAD) kernels->spread(blocks[b], in_place, distinct_rows, columns);
        else if (cursor->route == COPIED) copy_block(blocks[b], cursor, data, distinct_rows, columns, true);
        else if (cursor->held != data)
            elementwise_kernels()->fill(blocks[b].data, walk->joined_floats, (const float *)(cursor->held = data),
                                        cursor->step[COLUMNS] ? columns : 1);
    }
    if (walk->joined_floats) kernels->run(chain->steps, chain->step_count, blocks, 1, rows * columns);
    else kernels->run(chain->steps, chain->step_count, blocks, rows, columns);
    if (destination) copy_block(blocks[0], walk->cursors, destination, rows, columns, false);
}

static void copy_leaf(const struct walk *walk) {
    const struct cursor *to = &walk->cursors[0], *from = &walk->cursors[1];
    struct copy copy = copy_between(to->view, from->view);
    copy.from = from->data;
    for (; copy.rank < walk->rank; copy.rank++)
        copy.axes[copy.rank] = (struct copy_axis){walk->size[copy.rank], to->step[copy.rank], from->step[copy.rank], 0};
    copy_here(&copy);
}

static void choose_routes(struct walk *walk) {
    for (struct cursor *cursor = walk->cursors; cursor < walk->cursors + walk->count; cursor++) {
        if (!cursor->view) cursor->route = INTERMEDIATE;
        else if (cursor->view->dtype != DTYPE_F32) cursor->route = COPIED;
        else if (cursor->step[COLUMNS] == sizeof(float)) cursor->route = IN_PLACE;
        else cursor->route = cursor->step[COLUMNS] == 0 ? SPREAD : COPIED;
    }
}

/* Rows of a few channels would leave most of each vector empty. They are joined where each tensor's rows follow each
 * other or are all the same one, which is then repeated. Returns whether they are. */
static bool join_rows(struct walk *walk) {
    const int64_t columns = walk->size[COLUMNS];
    struct cursor *const end = walk->cursors + walk->count;
    if (columns > ROW_UNIT || columns % machine.costs.lanes == 0) return false;
    for (const struct cursor *cursor = walk->cursors; cursor < end; cursor++) {
        if (!cursor->view) continue;
        const bool dense = cursor->route == IN_PLACE && cursor->step[ROWS] == columns * (int64_t)sizeof(float);
        if (!dense && (cursor->route == COPIED || cursor->step[ROWS] || cursor == walk->cursors)) return false;
    }
    for (struct cursor *cursor = walk->cursors; cursor < end; cursor++)
        if (cursor->view && !cursor->step[ROWS]) cursor->route = REPEATED, cursor->held = NULL;
    return true;
}

/* The floats of the stack that each block gets, unless it is in place. */
static int64_t block_room(const struct walk *walk) {
    int stacked = 0;
    for (int b = 0; b < walk->count; b++) stacked += walk->cursors[b].route != IN_PLACE;
    return min64(STACK_FLOATS / max64(stacked, 1), BLOCK_FLOATS) / ROW_UNIT * ROW_UNIT;
}

void chain_run(const struct chain *chain, const struct region *region, const struct view *to) {
    struct cursor cursors[chain->block_count];
    struct block blocks[chain->block_count];
    struct walk walk = {.count = chain->block_count, .cursors = cursors};
    start_walk(&walk, chain, region, to);
    if (walk.count == 2 && chain->step_count == 0) {
        copy_leaf(&walk);
        return;
    }
    _Alignas(64) float stack[STACK_FLOATS];
    choose_routes(&walk);
    const bool joins = join_rows(&walk);
    const int64_t room = block_room(&walk), most = choose_rows(&walk) ? min64(room, TRANSPOSED_COLUMNS) : room,
                  columns = min64(walk.size[COLUMNS], most);
    const int64_t pitch = joins ? columns : round_up(columns, ROW_UNIT), rows = min64(room / pitch, walk.size[ROWS]);
    walk.joined_floats = joins ? rows * columns : 0;
    for (int b = 0, stacked = 0; b < walk.count; b++)
        if (cursors[b].route != IN_PLACE)
            blocks[b] = (struct block){stack + stacked++ * room, cursors[b].view && !cursors[b].step[ROWS] ? 0 : pitch};
    int64_t index[TENON_MAX_RANK] = {0};
    for (int a = 0; a < walk.rank;) {
        run_block(chain, &walk, index, blocks, min64(rows, walk.size[ROWS] - index[ROWS]),
                  min64(columns, walk.size[COLUMNS] - index[COLUMNS]));
        for (a = 0; a < walk.rank && (index[a] += a == COLUMNS ? columns : a == ROWS ? rows : 1) >= walk.size[a]; a++)
            index[a] = 0;
    }
}
