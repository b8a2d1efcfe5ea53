/* The inner loops. summary.c includes this once per instruction set, with ISA(name) giving each copy
 * its own names, TARGET its function attribute and LANES its floats per vector. */

#define vf ISA(vf)
#define vi ISA(vi)
#define vd ISA(vd)
#define vl ISA(vl)
typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef double vd __attribute__((vector_size(4 * LANES)));
typedef int64_t vl __attribute__((vector_size(4 * LANES)));
#define HALF (LANES / 2)

#define LOAD(type, address) ({ type loaded; memcpy(&loaded, address, sizeof loaded); loaded; })
#define ABS_F(x) ((vf)((vi)(x) & INT32_MAX))
#define ABS_D(x) ((vd)((vl)(x) & INT64_MAX))
#define KEEP_D(mask, x) ((vd)((mask) & (vl)(x)))

/* The minima and maxima return `b` where `a` is NaN. */
#if LANES == 16
#define MIN_F(a, b) _mm512_min_ps(a, b)
#define MAX_F(a, b) _mm512_max_ps(a, b)
#define MIN_D(a, b) _mm512_min_pd(a, b)
#define MAX_D(a, b) _mm512_max_pd(a, b)
#define WIDEN(floats) _mm512_cvtps_pd(_mm256_loadu_ps(floats))
#define WIDEN_HALF(x, h) _mm512_cvtps_pd((h) ? _mm512_extractf32x8_ps(x, 1) : _mm512_castps512_ps256(x))
#elif LANES == 8
#define MIN_F(a, b) _mm256_min_ps(a, b)
#define MAX_F(a, b) _mm256_max_ps(a, b)
#define MIN_D(a, b) _mm256_min_pd(a, b)
#define MAX_D(a, b) _mm256_max_pd(a, b)
#define WIDEN(floats) _mm256_cvtps_pd(_mm_loadu_ps(floats))
#define WIDEN_HALF(x, h) _mm256_cvtps_pd((h) ? _mm256_extractf128_ps(x, 1) : _mm256_castps256_ps128(x))
#else
#define PICK(type, bits, mask, a, b) ((type)(((bits)(mask) & (bits)(a)) | (~(bits)(mask) & (bits)(b))))
#define MIN_F(a, b) PICK(vf, vi, (a) < (b), a, b)
#define MAX_F(a, b) PICK(vf, vi, (a) > (b), a, b)
#define MIN_D(a, b) PICK(vd, vl, (a) < (b), a, b)
#define MAX_D(a, b) PICK(vd, vl, (a) > (b), a, b)
#define WIDEN(floats) ((vd){(floats)[0], (floats)[1]})
#define WIDEN_HALF(x, h) ((vd){(x)[2 * (h)], (x)[2 * (h) + 1]})
#endif

/* Adds 1 to the counts of the lanes in which a < b. GCC does not find AVX-512's masked form by itself. */
#if LANES == 16
#define COUNT_BELOW(counts, a, b) \
    ((vi)_mm512_mask_add_epi32((__m512i)(counts), _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), (__m512i)(counts), \
                               _mm512_set1_epi32(1)))
#else
#define COUNT_BELOW(counts, a, b) ((counts) - ((a) < (b)))
#endif

/* The first branch is there to be vectorised. */
#define CONVERT(type, value)                                                                    \
    if (stride == sizeof(type))                                                                 \
        for (; i < n; i++) { type x = LOAD(type, from + i * sizeof(type)); to[i] = (value); }   \
    else                                                                                        \
        for (; i < n; i++) { type x = LOAD(type, from + i * stride); to[i] = (value); }         \
    break

/* The dtypes that are exact as floats. */
#define CONVERT_NARROW                                                                          \
    case F32: CONVERT(float, x);                                                                \
    case BF16: CONVERT(uint16_t, float_of_bits((uint32_t)x << 16));                             \
    case F16: CONVERT(uint16_t, float_of_half(x));                                              \
    case BOOL: CONVERT(uint8_t, x != 0);                                                        \
    case U8: CONVERT(uint8_t, x);                                                               \
    case I8: CONVERT(int8_t, x);                                                                \
    case I16: CONVERT(int16_t, x)

TARGET static void ISA(to_floats)(int dtype, const char *restrict from, int64_t stride, int64_t n,
                                  float *restrict to) {
    int64_t i = 0;
#if LANES >= 8
    if (dtype == F16 && stride == 2)
        for (; i + 8 <= n; i += 8) _mm256_storeu_ps(to + i, _mm256_cvtph_ps(LOAD(__m128i, from + 2 * i)));
#endif
    switch (dtype) {
    CONVERT_NARROW;
    }
}

TARGET static void ISA(to_doubles)(int dtype, const char *restrict from, int64_t stride, int64_t n,
                                   double *restrict to) {
    int64_t i = 0;
    switch (dtype) {
    CONVERT_NARROW;
    case F64: CONVERT(double, x);
    case I32: CONVERT(int32_t, x);
    case I64: CONVERT(int64_t, (double)x);
    }
}

/* The last, partial vector of a block, with `filler` in the lanes beyond it. */
TARGET static inline vd ISA(load_doubles)(const double *x, int64_t left, double filler) {
    if (__builtin_expect(left >= HALF, 1)) return LOAD(vd, x);
    double lanes[HALF];
    for (int k = 0; k < HALF; k++) lanes[k] = k < left ? x[k] : filler;
    return LOAD(vd, lanes);
}

/* The common case in one pass: finite floats whose mean does not dwarf their spread. Their squares are
 * exact as doubles and cannot overflow. Returns 0 for a block that needs `careful_moments`. */
TARGET static int ISA(quick_moments)(const float *x, int64_t n, struct moments *m) {
    vd sums[2] = {0}, abs_sums[2] = {0}, squares[2] = {0};
    vf lows = (vf){0} + INFINITY, highs = -lows;
    vi negatives = {0}, positives = {0};
    int64_t i = 0;
    for (; i + LANES <= n; i += LANES) {
        __builtin_prefetch((const char *)(x + i) + PREFETCH_BYTES);
        vf v = LOAD(vf, x + i);
        lows = MIN_F(lows, v);
        highs = MAX_F(highs, v);
        negatives = COUNT_BELOW(negatives, v, (vf){0});
        positives = COUNT_BELOW(positives, (vf){0}, v);
        for (int h = 0; h < 2; h++) {
            vd d = WIDEN(x + i + h * HALF);
            sums[h] += d;
            abs_sums[h] += ABS_D(d);
            squares[h] += d * d;
        }
    }
    double sum = 0, abs_sum = 0, square = 0;
    float low = INFINITY, high = -INFINITY;
    int32_t negative = 0, positive = 0;
    for (int k = 0; k < HALF; k++) {
        sum += (sums[0] + sums[1])[k];
        abs_sum += (abs_sums[0] + abs_sums[1])[k];
        square += (squares[0] + squares[1])[k];
    }
    for (int k = 0; k < LANES; k++) {
        low = lows[k] < low ? lows[k] : low;
        high = highs[k] > high ? highs[k] : high;
        negative += negatives[k];
        positive += positives[k];
    }
    for (; i < n; i++) {
        double d = x[i];
        low = x[i] < low ? x[i] : low;
        high = x[i] > high ? x[i] : high;
        negative += d < 0;
        positive += d > 0;
        sum += d;
        abs_sum += fabs(d);
        square += d * d;
    }
    if (!(abs_sum < INFINITY)) return 0;
    double mean = sum / (double)n, m2 = square - sum * mean;
    if (low == high) m2 = 0;
    else if (m2 < square * 1e-4) return 0;
    *m = (struct moments){.finite = n, .negative = negative, .positive = positive, .min = low, .max = high,
                          .mean = mean, .abs_sum = abs_sum, .m2 = m2};
    return 1;
}

/* Any block, in two passes over the cache: classes and extremes, then scaled and shifted sums. */
TARGET static void ISA(careful_moments)(const double *x, int64_t n, struct moments *m) {
    vd lows = (vd){0} + INFINITY, highs = -lows;
    vl finites = {0}, negatives = {0}, positives = {0}, neg_infs = {0}, pos_infs = {0};
    for (int64_t i = 0; i < n; i += HALF) {
        vd v = ISA(load_doubles)(x + i, n - i, NAN);
        vl finite = (vl)(ABS_D(v) < INFINITY);
        finites -= finite;
        neg_infs -= (vl)(v == -INFINITY);
        pos_infs -= (vl)(v == INFINITY);
        v = (vd)((vl)v | ~finite);
        negatives -= (vl)(v < 0);
        positives -= (vl)(v > 0);
        lows = MIN_D(v, lows);
        highs = MAX_D(v, highs);
    }
    *m = NO_MOMENTS;
    for (int k = 0; k < HALF; k++) {
        m->finite += finites[k];
        m->negative += negatives[k];
        m->positive += positives[k];
        m->neg_inf += neg_infs[k];
        m->pos_inf += pos_infs[k];
        m->min = lows[k] < m->min ? lows[k] : m->min;
        m->max = highs[k] > m->max ? highs[k] : m->max;
    }
    m->nan = n - m->finite - m->neg_inf - m->pos_inf;
    if (!m->finite) return;

    double largest = -m->min > m->max ? -m->min : m->max;
    m->tier = (largest > TIER_EDGE) - (largest < 1 / TIER_EDGE);
    /* Shifting by the value nearest zero keeps every sign, and bounds the cancellation in m2 by n. */
    double scale = unit_of(-m->tier), shift = (m->min > 0 ? m->min : m->max < 0 ? m->max : 0) * scale;
    vd sums = {0}, abs_sums = {0}, squares = {0};
    for (int64_t i = 0; i < n; i += HALF) {
        vd v = ISA(load_doubles)(x + i, n - i, NAN);
        vd d = KEEP_D((vl)(ABS_D(v) < INFINITY), v * scale - shift);
        sums += d;
        abs_sums += ABS_D(d);
        squares += d * d;
    }
    double sum = 0, abs_sum = 0, square = 0, count = (double)m->finite;
    for (int k = 0; k < HALF; k++) {
        sum += sums[k];
        abs_sum += abs_sums[k];
        square += squares[k];
    }
    m->mean = shift + sum / count;
    m->abs_sum = abs_sum + fabs(shift) * count;
    m->m2 = square - sum * sum / count;
}

/* Adds `n` rows to the running statistics of `width` adjacent channels, a multiple of LANES. */
TARGET static void ISA(add_rows)(const float *const *rows, int n, int64_t width, struct columns *c) {
    for (int64_t at = 0; at < width; at += LANES) {
        vd sums[2], abs_sums[2], squares[2];
        for (int h = 0; h < 2; h++) {
            sums[h] = LOAD(vd, c->sum + at + h * HALF);
            abs_sums[h] = LOAD(vd, c->abs_sum + at + h * HALF);
            squares[h] = LOAD(vd, c->square + at + h * HALF);
        }
        vf lows = LOAD(vf, c->min + at), highs = LOAD(vf, c->max + at);
        vi finites = LOAD(vi, c->finite + at), positives = LOAD(vi, c->positive + at);
        for (int r = 0; r < n; r++) {
            vf v = LOAD(vf, rows[r] + at);
            vi finite = ABS_F(v) < INFINITY;
            vf or_zero = (vf)((vi)v & finite), or_nan = (vf)((vi)v | ~finite);
            finites -= finite;
            positives -= or_zero > 0;
            lows = MIN_F(or_nan, lows);
            highs = MAX_F(or_nan, highs);
            for (int h = 0; h < 2; h++) {
                vd d = WIDEN_HALF(or_zero, h);
                sums[h] += d;
                abs_sums[h] += ABS_D(d);
                squares[h] += d * d;
            }
        }
        for (int h = 0; h < 2; h++) {
            STORE(c->sum + at + h * HALF, sums[h]);
            STORE(c->abs_sum + at + h * HALF, abs_sums[h]);
            STORE(c->square + at + h * HALF, squares[h]);
        }
        STORE(c->min + at, lows);
        STORE(c->max + at, highs);
        STORE(c->finite + at, finites);
        STORE(c->positive + at, positives);
    }
}

/* Adding 1 to an exponent of all ones carries into the sign bit, whatever the width of the float. */
TARGET static int ISA(any_non_finite)(const char *x, int64_t bytes, uint64_t exponents) {
    uint64_t ones = exponents & ~(exponents << 1), signs = (exponents << 1) & ~exponents, found = 0;
    vl carries = {0};
    int64_t i = 0;
    typedef uint64_t words __attribute__((vector_size(sizeof(vl))));
    for (; i + 128 <= bytes; i += 128) {
        for (size_t k = 0; k < 128; k += sizeof(vl))
            carries |= (vl)((LOAD(words, x + i + k) & exponents) + ones);
    }
    for (; i + 8 <= bytes; i += 8) found |= (LOAD(uint64_t, x + i) & exponents) + ones;
    uint64_t tail = 0;
    for (int k = 0; i + k < bytes; k++) ((char *)&tail)[k] = x[i + k];
    found |= (tail & exponents) + ones;
    for (int k = 0; k < HALF; k++) found |= (uint64_t)carries[k];
    return (found & signs) != 0;
}

TARGET static int64_t ISA(count_between)(const double *x, int64_t n, double low, double high) {
    int64_t count = 0;
    for (int64_t i = 0; i < n; i++) count += (x[i] >= low) & (x[i] <= high);
    return count;
}

/* Adds to the four totals of Batch.compare. The filler is a pair that counts as within tolerance only. */
TARGET static void ISA(add_differences)(const double *x, const double *p, int64_t n, double rtol, double atol,
                                        double *totals) {
    vd gaps = {0}, sizes = {0};
    vl pairs = {0}, outside = {0};
    for (int64_t i = 0; i < n; i += HALF) {
        vd now = ISA(load_doubles)(x + i, n - i, INFINITY), then = ISA(load_doubles)(p + i, n - i, INFINITY);
        vd gap = ABS_D(now - then), size = ABS_D(then);
        vl finite = (vl)(ABS_D(now) < INFINITY) & (vl)(size < INFINITY);
        gaps += KEEP_D(finite, gap);
        sizes += KEEP_D(finite, size);
        pairs -= finite;
        outside -= ~((vl)(now == then) | (finite & (vl)(gap <= atol + rtol * size)));
    }
    for (int k = 0; k < HALF; k++) {
        totals[0] += gaps[k];
        totals[1] += sizes[k];
        totals[2] += (double)pairs[k];
        totals[3] += (double)outside[k];
    }
}

TARGET static double ISA(sum_squares)(const float *x, int64_t n) {
    vd squares[4] = {0};
    int64_t i = 0;
    for (; i + 4 * HALF <= n; i += 4 * HALF)
        for (int h = 0; h < 4; h++) squares[h] += WIDEN(x + i + h * HALF) * WIDEN(x + i + h * HALF);
    double square = 0;
    for (int k = 0; k < HALF; k++) square += (squares[0] + squares[1] + squares[2] + squares[3])[k];
    for (; i < n; i++) square += (double)x[i] * x[i];
    return square;
}

TARGET static void ISA(add_squares)(const float *restrict x, int64_t n, double *restrict squares) {
    for (int64_t i = 0; i < n; i++) squares[i] += (double)x[i] * x[i];
}

#define ADD_TERMS(type, word)                                \
    for (int64_t i = range.start; i < range.stop; i++) {     \
        type bits;                                           \
        memcpy(&bits, data + i * sizeof bits, sizeof bits);  \
        sum += checksum_term((uint32_t)(word), (uint32_t)i); \
    }

TARGET static uint32_t ISA(checksum)(const char *data, int item_bytes, struct range range) {
    uint32_t sum = 0;
    if (item_bytes == 1) ADD_TERMS(int8_t, bits)
    if (item_bytes == 2) ADD_TERMS(int16_t, bits)
    if (item_bytes == 4) ADD_TERMS(int32_t, bits)
    if (item_bytes == 8) ADD_TERMS(uint64_t, bits + (bits >> 32) * 0x297a2d39)
    return sum;
}
#undef ADD_TERMS

static const struct loops ISA(loops) = {
    ISA(to_floats), ISA(to_doubles), ISA(quick_moments), ISA(careful_moments),
    ISA(add_rows), ISA(any_non_finite), ISA(count_between), ISA(add_differences),
    ISA(sum_squares), ISA(add_squares), ISA(checksum),
};

#undef COUNT_BELOW
#undef MIN_F
#undef MAX_F
#undef MIN_D
#undef MAX_D
#undef WIDEN
#undef WIDEN_HALF
#undef ISA
#undef TARGET
#undef LANES
