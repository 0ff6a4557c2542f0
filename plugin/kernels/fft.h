/* Real FFTs of one line of vectors, in radix 2: see transform.h.
 *
 * A spectrum of n values holds the real part of bin k at k, for k <= n / 2, and its imaginary part at n - k. The points
 * are bin 0, bin n / 2, and then three for each other bin, in the order 1, n / 2 - 1, 2, ... in which they are found.
 * With W and Z the spectra of two sets of values, W Z follows from Wr Zr, Wi Zi and (Wr + Wi) (Zr + Zi). */
#ifndef TENON_KERNELS_FFT_H
#define TENON_KERNELS_FFT_H

#include "plugin/kernels/transform.h"
#include "plugin/kernels/vec.h"

/* cos(2 pi k / n), for k <= n / 4 */
INLINE double turn_cosine(int k, int n) {
    static const double cosines[] = {1,
                                     0.98078528040323045,
                                     0.92387953251128676,
                                     0.83146961230254524,
                                     0.70710678118654752,
                                     0.55557023301960222,
                                     0.38268343236508977,
                                     0.19509032201612827,
                                     0};
    return cosines[k * (FFT_MAX_INPUTS / n)];
}

/* A line in memory, of which only the first `count` vectors exist. The others read as zero. */
struct line {
    float *data;
    int64_t step;
    int count;
};

/* Turns the spectra of the even and of the odd values into that of all n. */
INLINE void join_halves(const int n, const vec *even, const vec *odd, vec *all) {
    const int half = n / 2;
    all[0] = even[0] + odd[0];
    all[half] = even[0] - odd[0];
    if (n < 4) return;
    all[n / 4] = even[n / 4];
    all[n - n / 4] = -odd[n / 4];
    UNROLL
    for (int k = 1; k < n / 4; k++) {
        /* The twiddle factor's larger part is taken out, which leaves six fused operations. */
        const double c = turn_cosine(k, n), s = turn_cosine(n / 4 - k, n);
        const vec larger = vec_splat((float)(c >= s ? c : s)), ratio = vec_splat((float)(c >= s ? s / c : c / s));
        const vec re = c >= s ? vec_fma(ratio, odd[half - k], odd[k]) : vec_fma(ratio, odd[k], odd[half - k]);
        const vec im = c >= s ? vec_fma(-ratio, odd[k], odd[half - k]) : vec_fma(ratio, odd[half - k], -odd[k]);
        all[k] = vec_fma(larger, re, even[k]);
        all[n - k] = vec_fma(larger, im, even[half - k]);
        all[half - k] = vec_fma(-larger, re, even[k]);
        all[half + k] = vec_fma(larger, im, -even[half - k]);
    }
}

/* The transpose of join_halves. */
INLINE void split_halves(const int n, const vec *all, vec *even, vec *odd) {
    const int half = n / 2;
    even[0] = all[0] + all[half];
    odd[0] = all[0] - all[half];
    if (n < 4) return;
    even[n / 4] = all[n / 4];
    odd[n / 4] = -all[n - n / 4];
    UNROLL
    for (int k = 1; k < n / 4; k++) {
        const vec c = vec_splat((float)turn_cosine(k, n)), s = vec_splat((float)turn_cosine(n / 4 - k, n));
        const vec re = all[k] - all[half - k], im = all[n - k] + all[half + k];
        even[k] = all[k] + all[half - k];
        even[half - k] = all[n - k] - all[half + k];
        odd[k] = vec_fma(c, re, -(s * im));
        odd[half - k] = vec_fma(s, re, c * im);
    }
}

/* forward_N is the spectrum of the N values first + i * apart, and backward_N its transpose. They go
 * depth first, so that few values are live at once. */
INLINE void forward_1(struct line from, const int first, const int apart, vec *spectrum) {
    (void)apart;
    spectrum[0] = first < from.count ? vec_load(from.data + first * from.step) : vec_splat(0);
}

INLINE void backward_1(const vec *spectrum, struct line to, const int first, const int apart) {
    (void)apart;
    if (first < to.count) vec_store_far(to.data + first * to.step, spectrum[0]);
}

#define FFT_LEVEL(n, half)                                                                            \
    INLINE void forward_##n(struct line from, const int first, const int apart, vec *spectrum) {      \
        vec even[half], odd[half];                                                                    \
        forward_##half(from, first, 2 * apart, even);                                                 \
        forward_##half(from, first + apart, 2 * apart, odd);                                          \
        join_halves(n, even, odd, spectrum);                                                          \
    }                                                                                                 \
    INLINE void backward_##n(const vec *spectrum, struct line to, const int first, const int apart) { \
        vec even[half], odd[half];                                                                    \
        split_halves(n, spectrum, even, odd);                                                         \
        backward_##half(even, to, first, 2 * apart);                                                  \
        backward_##half(odd, to, first + apart, 2 * apart);                                           \
    }
FFT_LEVEL(2, 1)
FFT_LEVEL(4, 2)
FFT_LEVEL(8, 4)
FFT_LEVEL(16, 8)
FFT_LEVEL(32, 16)

/* The complex bin that comes i-th among the points. */
INLINE int bin_at(int i, int n) {
    return i % 2 ? n / 2 - 1 - i / 2 : 1 + i / 2;
}

INLINE void put_point(struct line *to, vec value) {
    vec_store_far(to->data, value);
    to->data = opaque(to->data + to->step);
}

INLINE vec get_point(struct line *from) {
    const vec value = vec_load(from->data);
    from->data = opaque(from->data + from->step);
    return value;
}

/* SPREAD or EVALUATE. The second, which is the rarer, takes the scale and the signs. */
INLINE void fft_to_points(const int n, const bool spread, struct line from, struct line to) {
    vec spectrum[FFT_MAX_INPUTS];
    if (n == 16) forward_16(from, 0, 1, spectrum);
    else forward_32(from, 0, 1, spectrum);
    const float scale = 2.F / (float)n;
    put_point(&to, spread ? spectrum[0] : spectrum[0] * (scale / 2));
    put_point(&to, spread ? spectrum[n / 2] : spectrum[n / 2] * (scale / 2));
    UNROLL
    for (int i = 0; i < n / 2 - 1; i++) {
        const vec re = spectrum[bin_at(i, n)], im = spectrum[n - bin_at(i, n)];
        put_point(&to, spread ? re - im : re * scale);
        put_point(&to, spread ? re + im : im * -scale);
        put_point(&to, spread ? im : (re + im) * scale);
    }
}

/* The bias joins bin 0, which reaches every value unchanged. */
INLINE void fft_combine(const int n, struct line from, struct line to, vec bias) {
    vec spectrum[FFT_MAX_INPUTS];
    spectrum[0] = get_point(&from) + bias;
    spectrum[n / 2] = get_point(&from);
    UNROLL
    for (int i = 0; i < n / 2 - 1; i++) {
        const vec re = get_point(&from), im = get_point(&from), both = get_point(&from);
        spectrum[bin_at(i, n)] = re + both;
        spectrum[n - bin_at(i, n)] = im + both;
    }
    if (n == 16) backward_16(spectrum, to, 0, 1);
    else backward_32(spectrum, to, 0, 1);
}

#endif
