/* Which nodes are stored, and which are inlined: computed a tile at a time by the steps that need them.
 *
 * Maps form groups. A group has a root, and holds the maps whose every use leads to that root. Then:
 *   - A convolution that only a group uses is that group's producer, and the group is its epilogue.
 *   - Any other group is inlined in its consumer: as a convolution's prologue, a piece of a concatenation, or part of
 *     another group. With several consumers each computes it again, if that costs less than a pass over memory.
 *   - A concatenation of channels is inlined in the convolution that reads it. */
#include "plugin/ops/graph/schedule.h"

enum {
    MOST_IN_GROUP = 12,
    MOST_REPEATED = 4 /* the steps of a group that each consumer computes again */
};

static void use(struct node *node, struct node *consumer) {
    node->uses++;
    node->consumer = consumer;
}

static void count_uses(struct graph *g) {
    for (int i = 0; i < min64(g->output_count, g->call->out_count); i++) {
        if (!g->call->out[i].present) continue;
        use(g->outputs[i], NULL);
        g->outputs[i]->fusion.pinned = true;
    }
    for (struct node *node = g->last; node; node = node->previous)
        for (int i = 0; node->uses && i < node->operand_count; i++)
            if (node->operands[i]) use(node->operands[i], node);
}

/* A crop of a convolution that nothing else uses becomes the convolution, with other padding. */
static void absorb_crop(struct node *node) {
    struct node *conv = node->operands[0];
    if (conv->kind != NODE_CONV || conv->uses != 1 || conv->is.conv.g.padding_mode != PAD_ZEROS) return;
    union parameters cropped = conv->is;
    for (int d = 0; d < node->ndim; d++) {
        if (node->is.slice.step[d] != 1 || node->shape[d] == 0 || (d < 2 && node->shape[d] != conv->shape[d])) return;
        if (d < 2) continue;
        struct axis *axis = &cropped.conv.g.axes[3 - node->ndim + d];
        axis->pad += node->is.slice.start[d] * (cropped.conv.g.transposed ? 1 : -axis->stride);
        axis->out = node->shape[d];
    }
    node->kind = NODE_CONV;
    node->is = cropped;
    node->operands = conv->operands;
    node->operand_count = conv->operand_count;
    node->place = conv->place;
    conv->uses = 0;
}

/* Maps that follow different convolutions stay apart, so that each can be an epilogue. */
static void find_latest_conv(struct node *node) {
    for (int i = 0; i < node->operand_count; i++) {
        struct node *from = node->operands[i], *conv = from->kind == NODE_CONV ? from : from->fusion.latest_conv;
        if (conv && same_shape(from, node) &&
            (!node->fusion.latest_conv || conv->number > node->fusion.latest_conv->number))
            node->fusion.latest_conv = conv;
    }
}

static bool can_inline(const struct node *consumer, int index) {
    const struct node *node = consumer->operands[index];
    const bool in_map = consumer->kind == NODE_MAP && same_shape(node, consumer);
    const bool in_conv = consumer->kind == NODE_CONV && index == 0;
    if (node->constant != consumer->constant) return false;
    if (node->kind == NODE_MAP) return in_map || in_conv || consumer->kind == NODE_CONCAT;
    if (node->kind == NODE_CONCAT) return in_conv && node->is.axis == DIM_C && node->uses == 1;
    return node->kind == NODE_CONV && in_map;
}

/* All of the node's consumers have made their claims. */
static void join_group(struct node *node) {
    struct fusion *own = &node->fusion;
    struct node *root = own->pinned || own->shared ? NULL : own->root;
    if (node->kind == NODE_CONCAT) node->inlined = !own->pinned;
    if (node->kind == NODE_CONV && root && !root->producer) {
        root->producer = node;
        node->inlined = true;
    }
    if (node->kind != NODE_MAP) return;
    node->inlined = root && root->fusion.steps < MOST_IN_GROUP &&
                    (!own->latest_conv || own->latest_conv == root->fusion.latest_conv);
    if (!node->inlined) own->root = node;
    own->root->fusion.steps++;
}

static void claim_operands(struct node *node) {
    for (int i = 0; i < node->operand_count; i++) {
        if (!node->operands[i]) continue;
        struct fusion *claimed = &node->operands[i]->fusion;
        claimed->pinned |= !can_inline(node, i);
        claimed->shared |= node->kind != NODE_MAP || (claimed->root && claimed->root != node->fusion.root);
        claimed->root = node->fusion.root;
    }
    if (node->kind == NODE_MOMENTS && sums_over_pixels(node)) node->operands[0]->summed = true;
}

static void inline_group(struct node *node) {
    struct fusion *group = &node->fusion.root->fusion;
    for (int i = 0; i < node->operand_count; i++) {
        struct node *from = node->operands[i];
        const bool other_group = from->inlined && from->kind == NODE_MAP && from->fusion.root == from;
        if (other_group && group->steps + from->fusion.steps > MAX_CHAIN_STEPS) from->inlined = false;
        if (!from->inlined) group->streams += node_elements(from) == node_elements(node);
        if (!other_group || !from->inlined) continue;
        group->steps += from->fusion.steps;
        group->streams += from->fusion.streams;
    }
    if (node->fusion.root == node && !group->pinned && !node->producer)
        node->inlined = node->uses == 1 || (group->steps <= MOST_REPEATED && group->streams <= 1);
}

void graph_fuse(struct graph *g) {
    count_uses(g);
    if (!g->fuse) return;
    for (struct node *node = g->first; node; node = node->next) {
        if (node->uses && node->kind == NODE_SLICE) absorb_crop(node);
        if (node->uses && node->kind == NODE_MAP) find_latest_conv(node);
    }
    for (struct node *node = g->last; node; node = node->previous) {
        if (!node->uses) continue;
        join_group(node);
        claim_operands(node);
    }
    for (struct node *node = g->first; node; node = node->next)
        if (node->uses && node->kind == NODE_MAP) inline_group(node);
}
