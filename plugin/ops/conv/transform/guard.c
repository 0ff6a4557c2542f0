/* A cell's own scale is at least the sum over its taps of a share of the weights times the pixel's peak. The test goes
 * from the window to a tile to a cell, each time with a closer bound, and nearly all windows pass at once. */
#include "plugin/ops/conv/transform/guard.h"

#include <float.h>
#include <string.h>

/* The error that a cell may have, of its own scale; and the most that one of gain 1 has, of its tile's. */
#define LOCAL_TOLERANCE 1e-4F
#define UNIT_ERROR 3e-7F

/* A tile's sums have cancelled if all are below its mean input, times the weights' norm, times the gain over this. */
#define CANCELLATION 10.F

/* Between these, no point of a transform is denormal or overflows. */
#define LEAST_SAFE 1e-28F
#define MOST_SAFE 1e31F

/* A looser bound must leave room for the rounding of a closer one. */
#define MARGIN 0.99F

static float value_of(int32_t peak) {
    float value;
    memcpy(&value, &peak, sizeof value);
    return value;
}

/* Cells or pixels first + i * step, i < count, of some images. Only W can have a step. */
struct region {
    int64_t n, images, first[3], count[3], step;
};

static struct peak_range range_of(const int32_t *peaks, const int64_t strides[DIMS], const struct region *r) {
    struct peak_range range = {INT32_MAX, 0};
    peaks += r->n * strides[DIM_N] + r->first[0] * strides[DIM_D] + r->first[1] * strides[DIM_H] + r->first[2];
    for (int64_t n = 0; n < r->images; n++) {
        for (int64_t d = 0; d < r->count[0]; d++) {
            const int32_t *plane = peaks + n * strides[DIM_N] + d * strides[DIM_D];
            if (r->step == 1) magnitude_kernels()->widen_range(plane, r->count[2], r->count[1], strides[DIM_H], &range);
            for (int64_t h = 0; h < r->count[1] && r->step > 1; h++) {
                for (int64_t w = 0; w < r->count[2]; w++) {
                    const int32_t peak = plane[h * strides[DIM_H] + w * r->step];
                    range = (struct peak_range){peak < range.least ? peak : range.least,
                                                peak > range.most ? peak : range.most};
                }
            }
        }
    }
    return range;
}

/* Of the pixels that are no zeros of padding. */
static struct peak_range filled_range(const struct window *w, struct region pixels) {
    for (int a = 0; a < 3 && w->padded; a++) {
        clip_cells(pixels.first[a] - w->filled[a].first, a == 2 ? pixels.step : 1,
                   w->filled[a].end - w->filled[a].first, &pixels.first[a], &pixels.count[a]);
        pixels.first[a] = pixels.count[a] ? pixels.first[a] + w->filled[a].first : 0;
    }
    return range_of(w->peaks, stage_by_pixel(NULL, &w->input, 1).stride, &pixels);
}

static struct region whole(const struct box *box) {
    return (struct region){0, box->count[DIM_N], .count = {box->count[DIM_D], box->count[DIM_H], box->count[DIM_W]}, 1};
}

struct peak_range window_peaks(const struct window *w) {
    return filled_range(w, whole(&w->input));
}

static struct region cells_of_tile(const struct grid *grid, int64_t tile) {
    struct region cells = {.images = 1, .step = grid->shapes[2]->interleave};
    for (int a = 2; a >= 0; tile /= grid->tiles[a--]) {
        const struct band_shape *shape = grid->shapes[a];
        cells.first[a] = first_cell_of(shape, tile % grid->tiles[a]);
        cells.count[a] =
            min64(shape->outputs, ceil_div(grid->window->cells.count[DIM_D + a] - cells.first[a], shape->interleave));
    }
    cells.n = tile;
    return cells;
}

/* Of all that a tile's transform reads. */
static struct peak_range tile_range(const struct grid *grid, const struct region *cells) {
    struct region pixels = {cells->n, 1, .step = grid->axes[2].tap_step};
    for (int a = 0; a < 3; a++) {
        pixels.first[a] = pixel_of(grid, a, cells->first[a], 0);
        pixels.count[a] = (grid->shapes[a]->outputs - 1) * grid->axes[a].cell_step + grid->shapes[a]->reach + 1;
    }
    return filled_range(grid->window, pixels);
}

/* The taps through which none of the cells reads padding. Returns whether those are all. */
static bool sure_taps(const struct grid *grid, const struct region *cells, struct extent taps[3]) {
    bool all = true;
    for (int a = 0; a < 3; a++) {
        taps[a] = (struct extent){0, grid->bands[a]->taps};
        if (!grid->window->padded) continue;
        const struct extent *filled = &grid->window->filled[a];
        const int64_t step = grid->axes[a].tap_step,
                      last = cells->first[a] + (cells->count[a] - 1) * (a == 2 ? cells->step : 1);
        taps[a].first = max64(ceil_div(filled->first - pixel_of(grid, a, cells->first[a], 0), step), 0);
        taps[a].end = min64(ceil_div(filled->end - pixel_of(grid, a, last, 0), step), taps[a].end);
        all &= taps[a].first == 0 && taps[a].end == grid->bands[a]->taps;
    }
    return all;
}

/* `step` is between the cells of W, and `cell` gets each in turn. */
#define EACH_CELL(cells, cell)                                                                                    \
    for (struct suspect cell = {(int32_t)(cells)->n, {0}}; (cell).n < (cells)->n + (cells)->images; (cell).n++)   \
        for ((cell).at[0] = (int32_t)(cells)->first[0]; (cell).at[0] < (cells)->first[0] + (cells)->count[0];     \
             (cell).at[0]++)                                                                                      \
            for ((cell).at[1] = (int32_t)(cells)->first[1]; (cell).at[1] < (cells)->first[1] + (cells)->count[1]; \
                 (cell).at[1]++)                                                                                  \
                for ((cell).at[2] = (int32_t)(cells)->first[2];                                                   \
                     (cell).at[2] < (cells)->first[2] + (cells)->count[2] * (cells)->step;                        \
                     (cell).at[2] += (int32_t)(cells)->step)

static int64_t offset_of(const struct suspect *cell, const int64_t strides[DIMS]) {
    return cell->n * strides[DIM_N] + cell->at[0] * strides[DIM_D] + cell->at[1] * strides[DIM_H] +
           cell->at[2] * strides[DIM_W];
}

/* Strides of a stage of the window's pixels, as those between its cells. */
static void cell_strides(const struct grid *grid, const int64_t pixel[DIMS], int64_t cell[DIMS]) {
    cell[DIM_N] = pixel[DIM_N];
    for (int a = 0; a < 3; a++) cell[DIM_D + a] = pixel[DIM_D + a] * grid->axes[a].cell_step;
}

static int64_t tap_offset(const struct grid *grid, const int64_t strides[DIMS], const int64_t tap[3]) {
    int64_t offset = 0;
    for (int a = 0; a < 3; a++) offset += pixel_of(grid, a, 0, tap[a]) * strides[DIM_D + a];
    return offset;
}

static void add_cells(const struct region *cells, struct suspects *suspects) {
    EACH_CELL (cells, cell) suspects->cells[suspects->count++] = cell;
}

void add_suspects(const struct grid *grid, int64_t tile, struct suspects *suspects) {
    const struct region cells = tile < 0 ? whole(&grid->window->cells) : cells_of_tile(grid, tile);
    add_cells(&cells, suspects);
}

struct check {
    const struct grid *grid;
    const struct survey *survey;
    float allowance;                 /* how far a tile's peak may be above a cell's own scale */
    int64_t pixel[DIMS], cell[DIMS]; /* strides among the peaks */
};

static bool is_safe(const struct survey *survey, float least, float most) {
    return least > LEAST_SAFE && least * survey->smallest > LEAST_SAFE && most < MOST_SAFE &&
           most * survey->largest < MOST_SAFE;
}

static bool passes(const struct check *check, const struct region *cells, struct peak_range range) {
    if (range.most == 0) return true;
    const struct survey *survey = check->survey;
    const float least = value_of(range.least), most = value_of(range.most);
    if (!is_safe(survey, least, most)) return false;
    struct extent taps[3];
    float share = 0;
    if (sure_taps(check->grid, cells, taps)) share = survey->total;
    else
        for (int64_t d = taps[0].first; d < taps[0].end; d++)
            for (int64_t h = taps[1].first; h < taps[1].end; h++)
                for (int64_t w = taps[2].first; w < taps[2].end; w++)
                    share += survey->shares[(d * check->grid->bands[1]->taps + h) * check->grid->bands[2]->taps + w];
    return least * share * check->allowance * MARGIN >= most;
}

/* What the shares leave of each channel's weights meets at least the least of the peaks. */
static float own_scale(const struct check *check, const struct suspect *cell) {
    const struct grid *grid = check->grid;
    const int32_t *peaks = grid->window->peaks + band_origin(grid, check->pixel) + offset_of(cell, check->cell);
    const float *share = check->survey->shares;
    float sum = 0, least = FLT_MAX;
    for (int64_t d = 0; d < grid->bands[0]->taps; d++) {
        for (int64_t h = 0; h < grid->bands[1]->taps; h++) {
            const int32_t *line = peaks + d * check->pixel[DIM_D] + h * check->pixel[DIM_H];
            for (int64_t w = 0; w < grid->bands[2]->taps; w++) {
                const float peak = value_of(line[w * grid->axes[2].tap_step]);
                sum += *share++ * peak;
                least = peak < least ? peak : least;
            }
        }
    }
    return sum + (check->survey->total - check->survey->shared) * least;
}

static void check_tile(const struct check *check, const struct region *cells, struct suspects *suspects) {
    const struct peak_range range = tile_range(check->grid, cells);
    if (passes(check, cells, range)) return;
    const float most = value_of(range.most);
    const bool safe = is_safe(check->survey, most, most);
    EACH_CELL (cells, cell)
        if (!safe || own_scale(check, &cell) * check->allowance < most) suspects->cells[suspects->count++] = cell;
}

/* An offset that the weights cancel is in every pixel, so a few channels of one stand for the tile. */
enum { SAMPLED_CHANNELS = 64 };

static bool has_cancelled(struct samples one, const struct region *cells, const struct stage *sums) {
    one.count = 1;
    EACH_CELL (cells, cell) {
        one.sums = sums->data + offset_of(&cell, sums->stride);
        if (magnitude_kernels()->first_quiet(&one) > 0) return false;
    }
    return true;
}

/* One run of tiles along W: those whose cells have the same residue. */
static void check_run(const struct check *check, bool window_passes, int64_t first, int64_t count,
                      const struct stage *sums, int64_t columns, struct suspects *suspects) {
    const struct grid *grid = check->grid;
    const struct window *w = grid->window;
    const struct region cells = cells_of_tile(grid, first);
    const struct suspect corner = {(int32_t)cells.n,
                                   {(int32_t)cells.first[0], (int32_t)cells.first[1], (int32_t)cells.first[2]}};
    int64_t strides[DIMS], middle[3];
    cell_strides(grid, w->source.stride, strides);
    for (int a = 0; a < 3; a++) middle[a] = grid->bands[a]->taps / 2;
    const int64_t unit = cell_unit(grid->shapes[2]);
    struct samples line = {w->source.data + offset_of(&corner, strides) + tap_offset(grid, w->source.stride, middle),
                           sums->data + offset_of(&corner, sums->stride),
                           count,
                           unit * strides[DIM_W],
                           unit * sums->stride[DIM_W],
                           min64(w->input.count[DIM_C], SAMPLED_CHANNELS),
                           columns,
                           check->survey->norm * (float)grid->error_gain / CANCELLATION};
    while (line.count > 0) {
        const int64_t loud = magnitude_kernels()->first_quiet(&line);
        for (int64_t i = window_passes ? loud : 0; i <= loud && i < line.count; i++) {
            const struct region tile = cells_of_tile(grid, first + i * cells.step);
            struct samples one = line;
            one.x += i * line.x_step;
            if (i == loud && has_cancelled(one, &tile, sums)) add_cells(&tile, suspects);
            else if (!window_passes) check_tile(check, &tile, suspects);
        }
        line.count -= loud + 1, first += (loud + 1) * cells.step;
        if (line.count > 0) line.x += (loud + 1) * line.x_step, line.sums += (loud + 1) * line.sums_step;
    }
}

static struct check start_check(const struct grid *grid, const struct survey *survey) {
    struct check check = {grid, survey, .allowance = LOCAL_TOLERANCE / UNIT_ERROR / (float)grid->error_gain};
    memcpy(check.pixel, stage_by_pixel(NULL, &grid->window->input, 1).stride, sizeof check.pixel);
    cell_strides(grid, check.pixel, check.cell);
    return check;
}

void find_suspects(const struct grid *grid, const struct survey *survey, struct peak_range peaks,
                   const struct stage *sums, int64_t columns, struct suspects *suspects) {
    const struct region all = whole(&grid->window->cells);
    if (!survey->finite) add_cells(&all, suspects);
    if (!survey->finite || grid->points == 1) return;
    const struct check check = start_check(grid, survey);
    const bool window_passes = passes(&check, &all, peaks);
    const int64_t runs = grid->shapes[2]->interleave, width = grid->tiles[2];
    for (int64_t line = 0; line < grid->rows; line += width)
        for (int64_t run = 0; run < min64(runs, width); run++)
            check_run(&check, window_passes, line + run, ceil_div(width - run, runs), sums, columns, suspects);
}

static bool is_silent(const struct check *check, const struct suspect *cell) {
    const struct grid *grid = check->grid;
    const int32_t *peaks = grid->window->peaks + band_origin(grid, check->pixel) + offset_of(cell, check->cell);
    for (int64_t d = 0; d < grid->bands[0]->taps; d++)
        for (int64_t h = 0; h < grid->bands[1]->taps; h++)
            for (int64_t w = 0; w < grid->bands[2]->taps; w++)
                if (peaks[d * check->pixel[DIM_D] + h * check->pixel[DIM_H] + w * grid->axes[2].tap_step]) return false;
    return true;
}

void drop_silent_cells(const struct grid *grid, struct suspects *suspects) {
    const struct check check = start_check(grid, NULL);
    int64_t kept = 0;
    for (int64_t i = 0; i < suspects->count; i++)
        if (!is_silent(&check, &suspects->cells[i])) suspects->cells[kept++] = suspects->cells[i];
    suspects->count = kept;
}

/* The least part of the cells for which a tap reads no padding. That is at the first or the last tap of each axis. */
static float least_coverage(const struct grid *grid, const struct region *cells) {
    float part = 1;
    for (int a = 0; a < 3 && grid->window->padded; a++) {
        const struct extent *filled = &grid->window->filled[a];
        int64_t least = cells->count[a];
        for (int end = 0; end < 2; end++) {
            int64_t start, count = cells->count[a];
            clip_cells(pixel_of(grid, a, cells->first[a], end * (grid->bands[a]->taps - 1)) - filled->first,
                       grid->axes[a].cell_step * (a == 2 ? cells->step : 1), filled->end - filled->first, &start,
                       &count);
            least = min64(least, count);
        }
        part *= (float)least / (float)cells->count[a];
    }
    return part;
}

/* Whether the cells of dy, as a whole, meet enough of x through each tap. Where a tap reads padding for some, dy may
 * be small in all the others. */
static bool gradient_passes(const struct check *check, const struct region *cells, struct peak_range x,
                            struct peak_range dy) {
    const float x_most = value_of(x.most), dy_most = value_of(dy.most);
    if (x.most == 0 || dy.most == 0) return x_most < MOST_SAFE && dy_most < MOST_SAFE;
    const float x_least = value_of(x.least), dy_least = value_of(dy.least);
    if (!is_safe(&(struct survey){.smallest = dy_most, .largest = dy_most}, x_least, x_most) ||
        !(dy_most > LEAST_SAFE && dy_most < MOST_SAFE))
        return false;
    const float coverage = least_coverage(check->grid, cells);
    return x_least * (coverage == 1 ? 1 : coverage * dy_least / dy_most) * check->allowance >= x_most;
}

static bool each_tap_passes(const struct check *check, const struct region *cells, const struct stage *dy,
                            float x_most) {
    const struct grid *grid = check->grid;
    float all = 0;
    EACH_CELL (cells, cell) all += dy->data[offset_of(&cell, dy->stride)];
    if (!is_safe(&(struct survey){.smallest = all, .largest = all}, x_most, x_most) ||
        !(all > LEAST_SAFE && all < MOST_SAFE))
        return false;
    int64_t tap[3];
    for (tap[0] = 0; tap[0] < grid->bands[0]->taps; tap[0]++) {
        for (tap[1] = 0; tap[1] < grid->bands[1]->taps; tap[1]++) {
            for (tap[2] = 0; tap[2] < grid->bands[2]->taps; tap[2]++) {
                const int32_t *x = grid->window->peaks + tap_offset(grid, check->pixel, tap);
                float own = 0;
                EACH_CELL (cells, cell) {
                    own += dy->data[offset_of(&cell, dy->stride)] * value_of(x[offset_of(&cell, check->cell)]);
                    if (own * check->allowance >= all * x_most) goto next_tap;
                }
                return false;
            next_tap:;
            }
        }
    }
    return true;
}

int64_t find_suspect_tiles(const struct grid *grid, const struct stage *dy_peaks, bool *suspect) {
    const struct check check = start_check(grid, NULL);
    const struct region all = whole(&grid->window->cells);
    const int32_t *peaks = (const int32_t *)dy_peaks->data;
    if (gradient_passes(&check, &all, window_peaks(grid->window), range_of(peaks, dy_peaks->stride, &all))) return 0;
    int64_t count = 0;
    for (int64_t tile = 0; tile < grid->rows; count += suspect[tile++]) {
        const struct region cells = cells_of_tile(grid, tile);
        const struct peak_range x = tile_range(grid, &cells);
        suspect[tile] = !gradient_passes(&check, &cells, x, range_of(peaks, dy_peaks->stride, &cells)) &&
                        !each_tap_passes(&check, &cells, dy_peaks, value_of(x.most));
    }
    return count;
}

int64_t index_suspects(const struct grid *grid, const struct suspects *suspects, const int64_t tap[3],
                       const struct stage *cells, int64_t *inputs, int64_t *offsets) {
    const struct window *w = grid->window;
    const int64_t first = tap_offset(grid, w->source.stride, tap);
    int64_t strides[DIMS], count = 0;
    cell_strides(grid, w->source.stride, strides);
    for (const struct suspect *cell = suspects->cells; cell < suspects->cells + suspects->count; cell++) {
        bool filled = true;
        for (int a = 0; a < 3 && w->padded; a++) {
            const int64_t pixel = pixel_of(grid, a, cell->at[a], tap[a]);
            filled &= pixel >= w->filled[a].first && pixel < w->filled[a].end;
        }
        inputs[count] = first + offset_of(cell, strides), offsets[count] = offset_of(cell, cells->stride);
        count += filled;
    }
    return count;
}
