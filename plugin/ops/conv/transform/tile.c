#include "plugin/ops/conv/transform/guard.h"
#include "plugin/ops/conv/transform/narrow.h"
#include "plugin/ops/conv/transform/pack.h"

#include <stdatomic.h>
#include <string.h>

/* Where a transform magnifies the error of its products by more than this, their sums go in shorter parts. */
#define HIGH_GAIN 11.0
enum { DEPTH = 128, HIGH_GAIN_DEPTH = 64 };

struct job {
    const struct problem *p;
    const struct transform_plan *plan;
    const float *pack;
    struct matmuls matmuls;
    bool prefetches, long_runs;
    atomic_bool out_of_memory;
};

/* At the start of a worker's scratch: whose window, and whose points and tables, the rest of it holds. */
struct held {
    int64_t window;
    const struct band *bands[2];
    struct peak_range peaks;
};

static bool stays_in_cache(const struct transform_plan *plan) {
    return (double)plan->layout.floats * sizeof(float) < machine.l2_bytes * 0.6;
}

/* Groups go fastest, as they share the cache lines of a channels-last image. */
static struct window locate(const struct problem *p, const struct transform_plan *plan, int64_t number) {
    const int64_t group = number % p->g.groups;
    number /= p->g.groups;
    struct window w = locate_window(&p->g, plan->axes, &plan->tiling, &number);
    for (int a = 0; a < 3; a++) w.input.count[DIM_D + a] = transform_extent(plan, a, w.cells.count[DIM_D + a]);
    w.input.start[DIM_C] = group * p->g.in_channels, w.input.count[DIM_C] = p->g.in_channels;
    return w;
}

/* Blocks go fastest, as they share their points. But the phases of one band share those too, and in a channels-first y
 * they also share cache lines, which two workers should not. */
static void pick_phases_and_block(struct transform_tile *t, int64_t number) {
    const struct transform_plan *plan = t->plan;
    const int64_t phases = plan->axes[0].phases * plan->axes[1].phases, blocks = plan->layout.blocks;
    const bool phases_first =
        !view_is_channels_last(&t->p->y) && plan->axes[0].band_count == 1 && plan->axes[1].band_count == 1;
    const int64_t phase = phases_first ? number % phases : number / blocks;
    t->block = phases_first ? number / phases : number % blocks;
    t->phases[0] = phase / plan->axes[1].phases, t->phases[1] = phase % plan->axes[1].phases;
    struct box *cells = &t->window.cells;
    cells->start[DIM_C] = t->group * t->p->g.out_channels + t->block * plan->form.block;
    cells->count[DIM_C] = min64(plan->form.block, t->p->g.out_channels - t->block * plan->form.block);
}

/* Whether the sums may be y's own, as far as the products go. Transforms write whole tiles of whole vectors. */
static bool fits_in_y(const struct transform_tile *t, const struct box *whole_tiles) {
    const struct form *form = &t->plan->form;
    const int64_t channels = t->window.cells.count[DIM_C];
    if (form->operand != DTYPE_F32) return false;
    if (form->merged && (channels != form->phase_stride || t->p->y.stride[DIM_W] != channels)) return false;
    return is_direct(form) ||
           (channels % machine.costs.lanes == 0 && box_pixels(whole_tiles) == box_pixels(&t->window.cells));
}

static struct sums lay_out_sums(struct transform_tile *t, int64_t number) {
    const struct transform_plan *plan = t->plan;
    struct box whole_tiles = t->window.cells;
    for (int a = 0; a < 3; a++)
        whole_tiles.count[DIM_D + a] =
            round_up(whole_tiles.count[DIM_D + a], cell_unit(&plan->layout.axes[a].shapes[0]));
    const int64_t cell = cell_floats(&plan->form, &plan->axes[2], plan->form.block);
    t->cells = stage_by_pixel(t->scratch + plan->at_sums, &whole_tiles, cell);
    t->cells.phase_stride = plan->form.phase_stride;
    struct sums sums = {
        .stage = t->cells, t->cells.data, t->scratch + plan->at_spare, box_pixels(&whole_tiles) * cell, number};
    place_sums(&t->p->g, plan->axes, &t->window, t->phases, &sums);
    const bool cropped = box_pixels(&sums.box) < box_pixels(&t->window.cells) * plan->axes[2].phases;
    if (!cropped && fits_in_y(t, &whole_tiles)) move_sums_to_y(t->p, &t->cells, &sums);
    return sums;
}

/* Lays a value for each of the tile's channels out as the columns of one cell. */
static const float *spread_table(const struct transform_tile *t, const float *table, int64_t place) {
    const struct transform_plan *plan = t->plan;
    const int64_t floats = cell_floats(&plan->form, &plan->axes[2], plan->form.block);
    float *cell = t->scratch + plan->at_tables + place * floats;
    memset(cell, 0, floats * sizeof(float));
    for (int64_t phase = 0; phase < plan->axes[2].phases; phase++)
        memcpy(cell + phase * plan->form.phase_stride, table + t->window.cells.start[DIM_C],
               t->window.cells.count[DIM_C] * sizeof(float));
    return cell;
}

static const float *segment_bias(const struct transform_tile *t) {
    return t->bias + t->segment.first_phase * t->plan->form.phase_stride;
}

static void open_band(struct transform_tile *t, int b, bool fresh) {
    const struct transform_plan *plan = t->plan;
    struct grid *grid = &t->grid;
    grid->bands[2] = &plan->axes[2].bands[b];
    grid->shapes[2] = shape_of_band(plan, 2, grid->bands[2]);
    count_grid(grid);
    cut_sections(grid, &t->sections);
    t->operand = lay_out_operand(grid, t->scratch + plan->at_points + b * plan->band_points);
    int64_t *rows = (int64_t *)(t->scratch + plan->at_rows + b * plan->band_rows),
            *terms = (int64_t *)(t->scratch + plan->at_terms + b * plan->band_terms);
    t->rows = rows, t->terms = terms;
    if (!fresh) return;
    if (grid->points > 1 && grid->pieces > 0) spread_input(grid, &t->operand);
    for (int i = 0; i < t->sections.count; i++) rows = index_rows(grid, &t->sections.boxes[i], &t->operand, rows);
    index_terms(grid, &t->operand, plan->form.words, terms);
}

/* The terms of `words` from the word `first` on, for the strip that starts at `column`. */
static struct products multiply_strip(const struct transform_tile *t, const float *weights, int64_t first,
                                      int64_t words, int64_t column) {
    const struct grid *grid = &t->grid;
    const struct segment *segment = &t->segment;
    const int64_t k = words * grid->pieces, room = room_for_words(&t->plan->form, words) * grid->pieces,
                  width = min64(segment->strip, round_up(segment->columns, segment->panel) - column);
    const struct products products = {t->scratch + t->plan->at_products, width, point_stride(grid->rows * width)};
    int64_t *cells = (int64_t *)(t->scratch + t->plan->at_cells);
    int64_t *next = cells;
    for (int i = 0; i < t->sections.count && grid->points == 1; i++)
        next = index_cells(grid, &t->sections.boxes[i], &t->sums, next);
    for (int64_t row = 0; row < grid->rows && grid->points > 1; row++) cells[row] = row * width;
    const int64_t n = min64(width, t->columns - column);
    gemm_kernels()->multiply(&(struct product){
        .m = grid->rows,
        .n = grid->points > 1 ? round_up(n, machine.costs.lanes) : n,
        .k = k,
        .a = t->operand.data,
        .a_rows = t->rows,
        .a_terms = t->terms + first * grid->pieces,
        .in_runs = words % TERM_RUN && grid->pieces > 1 ? words / TERM_GROUP * TERM_GROUP * grid->pieces : k,
        .sections = t->sections.rows,
        .section_count = t->sections.count,
        .pieces = grid->pieces,
        .b = weights + column * grid->points * room,
        .b_row = segment->panel,
        .b_panel = k * segment->panel,
        .panel = (int)segment->panel,
        .c = grid->points > 1 ? products.data : t->sums.data + column,
        .c_rows = cells,
        .bias = grid->points > 1 ? NULL : segment_bias(t) + column,
        .accumulate = first > 0,
        .finishes = t->finishes,
        .addend = t->residual,
        .least = t->bounds.least,
        .most = t->bounds.most,
        .depth = grid->error_gain > HIGH_GAIN ? HIGH_GAIN_DEPTH : DEPTH,
        .upcoming = t->upcoming,
        .b_in_cache = t->plan->packing == PACK_IN_TILE || (t->upcoming && stays_in_cache(t->plan)),
        .batch = grid->points,
        .a_batch = t->operand.point,
        .b_batch = width * room,
        .c_batch = products.point});
    return products;
}

static void combine_strip(const struct transform_tile *t, const struct products *products, int64_t column) {
    if (t->grid.points == 1) return;
    struct stage sums = t->sums;
    sums.data += column;
    transform_cells(&t->grid, TRANSFORM_COMBINE, products, &sums, min64(products->row, t->columns - column),
                    segment_bias(t) + column);
}

/* Its segment is one strip. */
static const struct survey *pack_and_multiply(const struct transform_tile *t) {
    float *pack = t->scratch + t->plan->at_pack;
    struct survey *survey = (struct survey *)(t->scratch + t->plan->at_survey);
    struct packer packer = start_packer(t->p, t->plan, t->group, t->block, t->scratch);
    struct products products = {0};
    while (load_chunk(&packer)) {
        survey_chunk(&packer);
        pack_chunk(&packer, t->tap_phases, &t->segment, packer.first, packer.words, pack);
        products = multiply_strip(t, pack, packer.first, packer.words, 0);
    }
    combine_strip(t, &products, 0);
    survey_segment(&packer, t->tap_phases, &t->segment, survey);
    return survey;
}

/* By the definition, a tap at a time, each on the cells for which it reads no padding. */
static void redo_cells(const struct transform_tile *t, const struct survey *survey, struct suspects *suspects) {
    const struct grid *grid = &t->grid;
    int64_t *inputs = (int64_t *)(t->scratch + t->plan->at_redo), *cells = inputs + suspects->count,
            *channels = cells + suspects->count, tap[3];
    const int64_t *strides = t->sums.stride;
    for (const struct suspect *cell = suspects->cells; cell < suspects->cells + suspects->count; cell++)
        memcpy(t->sums.data + cell->n * strides[DIM_N] + cell->at[0] * strides[DIM_D] + cell->at[1] * strides[DIM_H] +
                   cell->at[2] * strides[DIM_W],
               segment_bias(t), t->columns * sizeof(float));
    if (survey->finite && t->window.peaks) drop_silent_cells(grid, suspects);
    if (suspects->count == 0) return;
    for (struct packer packer = start_packer(t->p, t->plan, t->group, t->block, t->scratch); load_chunk(&packer);) {
        for (int64_t c = 0; c < packer.words; c++) channels[c] = packer.first + c;
        for (tap[0] = 0; tap[0] < grid->bands[0]->taps; tap[0]++)
            for (tap[1] = 0; tap[1] < grid->bands[1]->taps; tap[1]++)
                for (tap[2] = 0; tap[2] < grid->bands[2]->taps; tap[2]++)
                    gemm_kernels()->multiply(
                        &(struct product){.m = index_suspects(grid, suspects, tap, &t->sums, inputs, cells),
                                          .n = t->columns,
                                          .k = packer.words,
                                          .a = t->window.source.data,
                                          .a_rows = inputs,
                                          .a_terms = channels,
                                          .b = packer.taps.data + staged_tap(&packer, t->tap_phases, tap),
                                          .b_row = packer.taps.stride[DIM_N],
                                          .b_panel = gemm_kernels()->panel,
                                          .c = t->sums.data,
                                          .c_rows = cells,
                                          .accumulate = true});
    }
}

static void compute_segment(struct job *job, const struct transform_tile *t, bool fresh) {
    const struct transform_plan *plan = t->plan;
    const struct survey *survey;
    if (plan->packing == PACK_IN_TILE) {
        survey = pack_and_multiply(t);
    } else {
        const float *weights = job->pack + pack_offset(&plan->layout, &plan->form, t->group, t->block, t->tap_phases);
        if (plan->form.operand != DTYPE_F32) {
            if (!multiply_narrow(t, &job->matmuls, weights, fresh)) job->out_of_memory = true;
            return;
        }
        survey = (const struct survey *)(job->pack + survey_offset(plan, t->group, t->block, t->tap_phases));
        for (int64_t column = 0; column < t->columns && !survey->designed; column += t->segment.strip) {
            const struct products products = multiply_strip(t, weights, 0, plan->form.words, column);
            combine_strip(t, &products, column);
        }
    }
    if (is_direct(&plan->form) && (survey->finite || !reads_zero_padding(&t->p->g))) return;
    struct suspects suspects = {(struct suspect *)(t->scratch + plan->at_suspects), 0};
    find_suspects(&t->grid, survey, ((const struct held *)t->scratch)->peaks, &t->sums, t->columns, &suspects);
    if (suspects.count) redo_cells(t, survey, &suspects);
}

static void compute_bands(struct job *job, struct transform_tile *t, bool fresh) {
    const struct form *form = &t->plan->form;
    const struct polyphase *w = &t->plan->axes[2];
    for (int b = 0; b < w->band_count; b++) {
        open_band(t, b, fresh);
        const struct band *band = &w->bands[b];
        for (int64_t phase = band->first_phase; phase < band->first_phase + band->phases; phase += t->segment.phases) {
            t->segment = segment_at(form, band, phase);
            t->tap_phases[2] = t->segment.tap_phase;
            t->sums = t->cells;
            t->sums.data += phase * t->cells.phase_stride;
            t->columns = form->merged ? t->segment.columns : t->window.cells.count[DIM_C];
            compute_segment(job, t, fresh);
        }
    }
}

static void rescale_sums(const struct transform_tile *t, const struct sums *sums) {
    const int64_t cell = t->cells.stride[DIM_W];
    elementwise_kernels()->rescale(&(struct rescale){
        sums->values, sums->floats / cell, cell, sums->values + sums->floats,
        t->p->y.dtype == DTYPE_I32 ? NULL : spread_table(t, t->p->integers.scales, 1), t->bias, false});
}

/* One product must give the final sums, which no guard will look at, and the residual must lie as y does. */
static void plan_finishing(const struct job *job, struct transform_tile *t, struct sums *sums) {
    const struct problem *p = t->p;
    t->finishes = false, t->residual = NULL;
    if (!activation_bounds(p, &t->bounds) || sums->values || !is_direct(&t->plan->form) || !job->pack ||
        t->plan->axes[2].phases > 1 || (!p->residual.present && p->activation.kind == ACTIVATION_NONE))
        return;
    t->tap_phases[2] = 0;
    if (!((const struct survey *)(job->pack + survey_offset(t->plan, t->group, t->block, t->tap_phases)))->finite)
        return;
    for (int d = 0; d < DIMS && p->residual.present; d++)
        if (p->y.shape[d] > 1 && p->residual.stride[d] != p->y.stride[d]) return;
    if (p->residual.present) t->residual = stage_in_place(&p->residual, &sums->box).data;
    t->finishes = sums->activated = true;
}

/* Returns whether the points and tables of the tile's bands are yet to be made. */
static bool open_tile(struct transform_tile *t, int64_t window) {
    const struct transform_plan *plan = t->plan;
    struct held *held = (struct held *)t->scratch;
    const bool fresh = held->window != window, guarded = !is_direct(&plan->form);
    t->window.peaks = guarded ? (int32_t *)(t->scratch + plan->at_peaks) : NULL;
    if (plan->form.operand != DTYPE_F32) open_narrow_window(t, fresh);
    else
        open_window(t->p, &t->window,
                    (struct window_room){t->scratch + plan->at_source, pixel_row(plan->form.words), guarded, fresh});
    if (fresh && guarded) held->peaks = window_peaks(&t->window);

    t->grid = (struct grid){.axes = plan->axes, .window = &t->window};
    bool same = !fresh;
    for (int a = 0; a < 2; a++) {
        const struct band *band = t->grid.bands[a] = band_of(&plan->axes[a], t->phases[a]);
        t->grid.shapes[a] = shape_of_band(plan, a, band);
        t->tap_phases[a] = band->tap_phase + t->phases[a] - band->first_phase;
        same = same && held->bands[a] == band;
        held->bands[a] = band;
    }
    held->window = window;
    return !same;
}

static void run_tile(void *closure, int64_t number, void *scratch) {
    struct job *job = closure;
    const struct problem *p = job->p;
    const struct transform_plan *plan = job->plan;
    const int64_t per_window = tiles_per_window(plan), window = number / per_window;
    struct transform_tile t;
    t.p = p, t.plan = plan, t.scratch = scratch, t.group = window % p->g.groups, t.window = locate(p, plan, window);
    if (box_pixels(&t.window.cells) == 0) return;
    pick_phases_and_block(&t, number % per_window);
    struct sums sums = lay_out_sums(&t, number);
    if (box_pixels(&sums.box) == 0) return;
    const bool fresh = open_tile(&t, window);
    t.bias = spread_table(&t, p->biases, 0);
    plan_finishing(job, &t, &sums);

    /* The products fetch this tile's output, and on a window's last tile the next window. */
    struct upcoming upcoming[3];
    const bool last = (number + 1) % per_window == 0 && number + 1 < plan->outline.tiles;
    t.upcoming = job->prefetches ? upcoming : NULL;
    if (t.upcoming && last) upcoming[2] = input_memory(p, locate(p, plan, window + 1).input);
    if (t.upcoming) {
        output_memory(p, &sums.box, upcoming, last ? &upcoming[2] : NULL);
        t.upcoming = pace_upcoming(upcoming, plan->tile_terms, job->long_runs);
    }
    compute_bands(job, &t, fresh);
    if (is_integer(p)) rescale_sums(&t, &sums);
    finish_tile(p, &sums);
}

bool transform_run(struct call *call, const struct problem *p, const void *state, char *shared) {
    const struct transform_plan *plan = state;
    const bool narrow = plan->form.operand != DTYPE_F32;
    struct job job = {.p = p, .plan = plan};
    if (plan->packing != PACK_IN_TILE && !(job.pack = pack_weights(call, p, plan, (float *)shared))) return false;
    const double bytes = image_bytes(p);
    job.prefetches = is_direct(&plan->form) ? repays_prefetch(p) : bytes > machine.l2_bytes;
    /* Even a CPU that follows long runs gains if they come from memory, or the products have nothing else to fetch. */
    job.long_runs = !machine.costs.follows_runs || (stays_in_cache(plan) && view_is_channels_last(&p->x)) ||
                    (is_direct(&plan->form) && bytes > machine.l3_bytes);
    job.out_of_memory = narrow && !matmuls_acquire(p, plan, &job.matmuls);
    if (!job.out_of_memory) {
        for (int w = 0; w < call->workers; w++) ((struct held *)worker_scratch(call, w))->window = -1;
        if (narrow) onednn_open_scratch(call, plan->at_matmul);
        call_parallel(call, plan->outline.tiles, run_tile, &job);
        if (narrow) onednn_close_scratch(call, plan->at_matmul);
    }
    if (narrow) matmuls_release(&job.matmuls);
    return !job.out_of_memory || call_fail(call, TENON_NO_MEMORY, "oneDNN cannot allocate what a matrix product needs");
}
