/* The packed forms of a weight. Each has a short menu of them, which follows from its shape and attributes alone. */
#ifndef TENON_CONV_FORM_H
#define TENON_CONV_FORM_H

#include "plugin/ops/conv/transform/points.h"

/* The output channels go in blocks. The sums of a block hold, for each cell, its W phases `phase_stride` apart. One
 * product serves a segment of those columns: a band's phases if they are merged, and otherwise a single phase. */
struct form {
    struct axis_form axes[3];
    enum dtype operand; /* f32, or in direct products bf16 or u8, two or four channels to a 32-bit word */
    int merged;         /* No field leaves padding, since a form is part of its pack's key. */
    int block, phase_stride;
    int words; /* of one pixel's input channels */
};

static inline bool is_direct(const struct form *form) {
    return form->axes[0].inputs == 1 && form->axes[1].inputs == 1 && form->axes[2].inputs == 1;
}

static inline int64_t channels_per_word(const struct form *form) {
    return form->operand == DTYPE_F32 ? 1 : form->operand == DTYPE_BF16 ? 2 : 4;
}

/* The words that each point of a pack has room for. One to spare keeps the points, which are written together, out of
 * each other's cache sets. */
static inline int64_t room_for_words(const struct form *form, int64_t words) {
    return words + (!is_direct(form) && words % TERM_GROUP == 0);
}

/* The columns of a segment go in strips of whole panels, each of which is one batch of products. */
struct segment {
    int64_t first_phase, tap_phase, phases;
    int64_t columns, panel, strip;
};

/* The segment that starts at that phase of a band. */
struct segment segment_at(const struct form *form, const struct band *band, int64_t phase);

/* The floats of a cell's sums, with room for the last vector of each segment. */
int64_t cell_floats(const struct form *form, const struct polyphase *w, int64_t channels);

/* A pack is [group][D tap phase][H tap phase][block][W segment][strip][point][panel][term][column]. Tap phases below
 * `longer` have one tap more than the others. */
struct pack_layout {
    struct {
        int64_t longer, phases;
        int64_t taps[2];
        struct band_shape shapes[2]; /* of the longer ones, and of the others */
    } axes[3];
    int64_t blocks, widths[2]; /* columns of all the longer W phases, and of the others */
    int64_t floats;
};

void lay_out_pack(const struct geometry *g, const struct polyphase axes[3], const struct form *form,
                  struct pack_layout *layout);

static inline const struct band_shape *shape_of_phase(const struct pack_layout *layout, int a, int64_t tap_phase) {
    return &layout->axes[a].shapes[tap_phase >= layout->axes[a].longer];
}

int64_t pack_offset(const struct pack_layout *layout, const struct form *form, int64_t group, int64_t block,
                    const int64_t tap_phases[3]);

/* Direct products, of that type. */
struct form direct_form(const struct geometry *g, enum dtype operand);

/* Whether a layer has the channels and the taps for transforms to pay. */
bool repays_transforms(const struct geometry *g, const struct polyphase axes[3]);

/* A weight's forms with transforms, for many pixels and for few; and whether its direct form may be kept too. */
struct menu {
    int count;
    struct form forms[2];
    bool keeps_direct;
};

/* Whether oneDNN's pack is on the menu: for a layer with no arithmetic to save, on a CPU whose costs
 * were not measured. */
bool packs_for_onednn(const struct problem *p);

/* `axes` may have any shift. */
struct menu weight_menu(const struct problem *p, const struct polyphase axes[3]);

/* Of an axis, for each cell: products, points of the input and points of the output. And the rows of its weights, the
 * cells and the points of a tile, and the error gain. Those of all axes are their products. */
struct form_tally {
    double products, inputs, outputs, rows, cells, points, gain;
};

/* Calls `visit` for each choice of a form on every axis whose gain is at most that. Of those that mirror each other,
 * the one that transforms the inner axes comes first. */
typedef void (*form_visitor)(void *closure, const struct axis_form forms[3], const struct form_tally *tally);
void each_form(const struct geometry *g, const struct polyphase axes[3], double gain, form_visitor visit,
               void *closure);

/* Cycles for one vector of one point, on its way to or from the products. */
static inline double point_cycles(const struct axis_form axes[3]) {
    double cycles = machine.costs.store;
    for (int a = 0; a < 3; a++)
        if (axes[a].inputs > 1) cycles += is_fft(axes[a].inputs) ? machine.costs.fft : machine.costs.winograd;
    return cycles;
}

#endif
