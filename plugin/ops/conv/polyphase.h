/* Either kind of convolution as plain correlations, each over a window of the input.
 *
 * Along a transposed axis of stride s, output o + shift = cell * s + phase, and each phase is a correlation with every
 * s-th tap. Neighbouring phases that read the same inputs form a band. Any other axis has one phase, and its cells are
 * its outputs. Along a dilated D or H, each residue of the outputs by the dilation is an undilated problem of its
 * own. */
#ifndef TENON_CONV_POLYPHASE_H
#define TENON_CONV_POLYPHASE_H

#include "plugin/ops/conv/epilogue.h"
#include "plugin/ops/conv/prologue.h"
#include "plugin/tile/balance.h"

/* With tap r < taps, cell j reads pixel offset + j * cell_step + r * tap_step of the window. */
struct band {
    int64_t first_phase, phases;
    int64_t tap_phase; /* the first phase's taps, modulo the stride */
    int64_t taps, offset;
};

enum { MAX_BANDS = 3 };

struct polyphase {
    struct band bands[MAX_BANDS];
    int band_count;
    bool reversed; /* r counts the weight's taps from the last */
    int64_t phases, shift, cells;
    int64_t cell_step, tap_step;
    int64_t residues, spacing; /* how many there are, and the outputs between their cells */
    int64_t origin, load_step; /* The window of cell 0 holds the inputs origin + i * load_step. */
};

/* Whether no axis is both transposed with a stride and dilated, and none is absurdly sparse. */
bool has_polyphase_form(const struct geometry *g);

/* `shifted` starts the cells where all phases read the same inputs. That saves a band, but may add a cell. */
void cut_phases(const struct axis *axis, bool transposed, int a, bool shifted, struct polyphase *out);

const struct band *band_of(const struct polyphase *axis, int64_t phase);

/* The index among the weight's taps. */
static inline int64_t weight_tap(const struct polyphase *axis, int64_t tap_phase, int64_t taps, int64_t r) {
    return axis->reversed ? tap_phase + (taps - 1 - r) * axis->phases : r;
}

/* The pixels of a window for that many cells, with direct products. */
int64_t window_extent(const struct polyphase *axis, int64_t cells);

/* All cells as one tile, repeated for each residue. */
struct tiling tiling_of_cells(const struct polyphase axes[3], int64_t batch);

/* A box of cells, and the input that it reads. */
struct window {
    int64_t residues[3];
    struct box cells;
    struct box input;    /* in x, which it may reach outside of */
    struct stage source; /* of the input, by pixel */
    int32_t *peaks;      /* of the input's pixels, densely; or NULL */
    struct extent filled[3];
    bool padded; /* Some pixels are zeros of padding. */
};

/* Takes the next digits of a tile's number. Sets the pixels of `cells`, and of `input` as for direct products. */
struct window locate_window(const struct geometry *g, const struct polyphase axes[3], const struct tiling *tiling,
                            int64_t *number);

/* Sets the source, which is x itself where that will do, and else `room`, with pixels `row` floats apart. Only a
 * `fresh` window is loaded. In x, whole vectors are read only if `whole_vectors`. */
struct window_room {
    float *room;
    int64_t row;
    bool whole_vectors, fresh;
};
void open_window(const struct problem *p, struct window *w, struct window_room how);

/* Floats between staged pixels. Whole vectors that run past a pixel's channels find those of the next. */
static inline int64_t pixel_row(int64_t channels) {
    return channels % 128 ? channels : channels + 16;
}

/* Sets the box of y that the cells hold in one phase of D and of H, and points their stage, which is by cell, at it. */
void place_sums(const struct geometry *g, const struct polyphase axes[3], const struct window *w,
                const int64_t phases[2], struct sums *sums);

/* If y can hold sums by pixel, points `cells` at it and makes that the sums' place. No cropped cell may be written. */
void move_sums_to_y(const struct problem *p, struct stage *cells, struct sums *sums);

#endif
