/* The CPU kernels, called through ctypes by native.py. Needs GCC or Clang, and nothing of Python's.
 *
 * A tensor is read in blocks that fit the L1 cache. A block is used where it lies when it can be, and
 * is otherwise gathered and converted on the stack, so the inner loops see only contiguous values. */

#include <float.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "view.h"
#include "moments.h"
#include "ranks.h"
#include "team.h"

#define EXPORT __attribute__((visibility("default")))
#define STORE(address, value) \
    ({ __typeof__(value) stored = (value); memcpy(address, &stored, sizeof stored); })

#define BLOCK 2048
#define SHORTEST_RUN 128 /* shorter contiguous runs are cheaper gathered into one block */
#define PREFETCH_BYTES 8192
#define TILE_ROWS 8
#define TILE_COLUMNS 512
#define WIDEST_VECTOR 16

/* As in summary.py. */
#define LOWEST_EXPONENT (-149)
#define HISTOGRAM_BINS 277
#define SUMMARY_WIDTH 12

struct columns {
    double sum[TILE_COLUMNS], abs_sum[TILE_COLUMNS], square[TILE_COLUMNS];
    float min[TILE_COLUMNS], max[TILE_COLUMNS];
    int32_t finite[TILE_COLUMNS], positive[TILE_COLUMNS];
};

struct loops {
    void (*to_floats)(int, const char *, int64_t, int64_t, float *);
    void (*to_doubles)(int, const char *, int64_t, int64_t, double *);
    int (*quick_moments)(const float *, int64_t, struct moments *);
    void (*careful_moments)(const double *, int64_t, struct moments *);
    void (*add_rows)(const float *const *, int, int64_t, struct columns *);
    int (*any_non_finite)(const char *, int64_t, uint64_t);
    int64_t (*count_between)(const double *, int64_t, double, double);
    void (*add_differences)(const double *, const double *, int64_t, double, double, double *);
    double (*sum_squares)(const float *, int64_t);
    void (*add_squares)(const float *, int64_t, double *);
    uint32_t (*checksum)(const char *, int, struct range);
};

/* One element's term of a checksum, as checksum.py defines it. */
static inline uint32_t checksum_term(uint32_t word, uint32_t position) {
    uint32_t x = (word + position * 0x3c6ef373) * 0x2c1b3c6d;
    x = (x ^ (uint32_t)((int32_t)x >> 15)) * 0x297a2d39;
    return x ^ (uint32_t)((int32_t)x >> 15);
}

static inline float float_of_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float float_of_half(uint16_t half) {
    uint32_t magnitude = (uint32_t)(half & 0x7fff) << 13, bits;
    float rebiased = float_of_bits(magnitude) * 0x1p112f;
    memcpy(&bits, &rebiased, sizeof bits);
    return float_of_bits(bits | (magnitude >= 0x0f800000 ? 0x7f800000 : 0) | (uint32_t)(half & 0x8000) << 16);
}

#define ISA(name) name##_baseline
#define TARGET
#define LANES 4
#include "loops.h"

#ifndef MOST_LANES /* The tests lower it, to reach the loops that their processor would not choose. */
#define MOST_LANES WIDEST_VECTOR
#endif

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#define ISA(name) name##_avx2
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define LANES 8
#include "loops.h"
#define ISA(name) name##_avx512
#define TARGET __attribute__((target("avx512f,avx512dq,fma,f16c")))
#define LANES 16
#include "loops.h"
#endif

static const struct loops *loops = &loops_baseline;

/* `parallel` is GOMP_parallel, or NULL to stay on the calling thread. Returns the version of this
 * interface, so that Python can refuse a stale build. */
EXPORT int tmon_setup(parallel_fn parallel) {
    openmp_parallel = parallel;
#ifdef __x86_64__
    unsigned a, b, c, d;
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_FMA) && (c & bit_F16C)) {
        if (MOST_LANES >= 8) loops = &loops_avx2;
        if (MOST_LANES >= 16 && __builtin_cpu_supports("avx512dq")) loops = &loops_avx512;
    }
#endif
    return 2;
}

/* Up to *n elements from `start`, as F32 or F64. May lower *n in order to return them in place. */
static inline const void *fetch(const struct view *v, int64_t start, int64_t *n, int as, void *buffer) {
    int64_t index[MAX_DIMS], offset = locate(v, start, index), run = v->size[0] - index[0];
    const char *first = v->data + offset;
    if (v->dtype == as && v->stride[0] == ITEM_BYTES[as] && (run >= *n || run >= SHORTEST_RUN) &&
        ((uintptr_t)first & (uintptr_t)(ITEM_BYTES[as] - 1)) == 0) {
        *n = smaller(*n, run);
        return first;
    }
    for (int64_t done = 0; done < *n; done += run) {
        run = smaller(*n - done, v->size[0] - index[0]);
        const char *from = v->data + offset;
        if (as == F32) loops->to_floats(v->dtype, from, v->stride[0], run, (float *)buffer + done);
        else loops->to_doubles(v->dtype, from, v->stride[0], run, (double *)buffer + done);
        offset = advance(v, offset, index, run);
    }
    return buffer;
}

static int64_t parts_for(const struct tensor *t) { return smaller(t->threads, MAX_PARTS); }

/* ---- The summary ---- */

static struct moments moments_of(const struct view *v, struct range range) {
    union { float floats[BLOCK]; double doubles[BLOCK]; } buffer __attribute__((aligned(64)));
    struct moments total = NO_MOMENTS, block;
    for (int64_t at = range.start, n; at < range.stop; at += n) {
        n = smaller(BLOCK, range.stop - at);
        const float *floats = v->dtype < F64 ? fetch(v, at, &n, F32, buffer.floats) : NULL;
        if (!floats || !loops->quick_moments(floats, n, &block)) {
            const double *doubles = fetch(v, at, &n, F64, buffer.doubles);
            loops->careful_moments(doubles, n, &block);
        }
        merge(&total, block);
    }
    return total;
}

struct summary_job {
    struct view view;
    int64_t parts;
    struct moments results[MAX_PARTS];
};

static void summary_part(void *shared, int64_t part) {
    struct summary_job *job = shared;
    job->results[part] = moments_of(&job->view, share_of(job->view.count, BLOCK, part, job->parts));
}

EXPORT void tmon_summary(const struct tensor *t, double *out) {
    struct summary_job job;
    uint64_t mode = swap_fp_mode(DEFAULT_FP_MODE);
    make_view(&job.view, t, -1);
    job.parts = parts_for(t);
    run_parts(summary_part, &job, job.parts, t->threads);
    for (int64_t part = 1; part < job.parts; part++) merge(job.results, job.results[part]);
    write_summary(job.results, job.view.repeat, out);
    swap_fp_mode(mode);
}

/* ---- Per-channel statistics ---- */

struct channels_job {
    struct view rest; /* the elements of channel 0 */
    int64_t channels, stride, parts;
    double *out;
};

static void channels_one_by_one(void *shared, int64_t part) {
    struct channels_job *job = shared;
    struct view view = job->rest;
    struct range range = share_of(job->channels, 1, part, job->parts);
    for (int64_t channel = range.start; channel < range.stop; channel++) {
        view.data = job->rest.data + channel * job->stride;
        struct moments m = moments_of(&view, (struct range){0, view.count});
        write_channel(&m, job->out + channel, job->channels);
    }
}

static void sum_columns(const struct channels_job *job, int64_t first, int64_t width, struct columns *c) {
    const struct view *v = &job->rest;
    float buffer[TILE_ROWS][TILE_COLUMNS] __attribute__((aligned(64)));
    const float *rows[TILE_ROWS];
    int64_t padded = (width + WIDEST_VECTOR - 1) / WIDEST_VECTOR * WIDEST_VECTOR;
    int in_place = v->dtype == F32 && job->stride == 4 && padded == width && (uintptr_t)v->data % 4 == 0;
    for (int64_t i = 0; i < padded; i++) {
        c->sum[i] = c->abs_sum[i] = c->square[i] = 0;
        c->finite[i] = c->positive[i] = 0;
        c->min[i] = INFINITY;
        c->max[i] = -INFINITY;
    }
    for (int r = 0; r < TILE_ROWS; r++)
        for (int64_t i = width; i < padded; i++) buffer[r][i] = 0;
    int64_t index[MAX_DIMS], offset = locate(v, 0, index) + first * job->stride;
    for (int64_t row = 0; row < v->count; row += TILE_ROWS) {
        int n = (int)smaller(TILE_ROWS, v->count - row);
        for (int r = 0; r < n; r++) {
            if (!in_place) loops->to_floats(v->dtype, v->data + offset, job->stride, width, buffer[r]);
            rows[r] = in_place ? (const float *)(v->data + offset) : buffer[r];
            offset = advance(v, offset, index, 1);
        }
        loops->add_rows(rows, n, padded, c);
    }
}

static void channels_side_by_side(void *shared, int64_t part) {
    struct channels_job *job = shared;
    struct columns c __attribute__((aligned(64)));
    struct range range = share_of(job->channels, 16, part, job->parts);
    for (int64_t first = range.start; first < range.stop; first += TILE_COLUMNS) {
        int64_t width = smaller(TILE_COLUMNS, range.stop - first);
        sum_columns(job, first, width, &c);
        for (int64_t i = 0; i < width; i++) {
            /* m2 loses digits here, but only mean^2 + m2 / n is reported. */
            double mean = c.sum[i] / c.finite[i];
            struct moments m = {.finite = c.finite[i], .positive = c.positive[i], .min = c.min[i],
                                .max = c.max[i], .mean = mean, .abs_sum = c.abs_sum[i],
                                .m2 = c.square[i] - c.sum[i] * mean};
            write_channel(&m, job->out + first + i, job->channels);
        }
    }
}

EXPORT void tmon_channels(const struct tensor *t, const int64_t *dim, double *out) {
    struct channels_job job = {.channels = t->layout[*dim], .stride = stride_bytes(t, *dim),
                               .parts = parts_for(t), .out = out};
    make_view(&job.rest, t, *dim);
    int innermost = job.stride < job.rest.stride[0] || job.rest.count == 1;
    int side_by_side = innermost && t->dtype < F64 && job.channels >= 4 && job.rest.count <= INT32_MAX;
    run_parts(side_by_side ? channels_side_by_side : channels_one_by_one, &job, job.parts, t->threads);
}

/* ---- The check for NaN and Inf ---- */

struct finite_job {
    struct view view;
    int64_t parts;
    int found;
};

static void finite_part(void *shared, int64_t part) {
    static const uint64_t EXPONENTS[] = {
        [F32] = 0x7f8000007f800000, [BF16] = 0x7f807f807f807f80,
        [F16] = 0x7c007c007c007c00, [F64] = 0x7ff0000000000000,
    };
    struct finite_job *job = shared;
    const struct view *v = &job->view;
    struct range range = share_of(v->count, BLOCK, part, job->parts);
    int found = 0, bytes = ITEM_BYTES[v->dtype], as = v->dtype == F64 ? F64 : F32;
    if (v->ndim == 1 && v->stride[0] == bytes) {
        const char *first = v->data + range.start * bytes;
        found = loops->any_non_finite(first, (range.stop - range.start) * bytes, EXPONENTS[v->dtype]);
    } else {
        union { float floats[BLOCK]; double doubles[BLOCK]; } buffer;
        for (int64_t at = range.start, n; at < range.stop && !found; at += n) {
            n = smaller(BLOCK, range.stop - at);
            const char *block = fetch(v, at, &n, as, &buffer);
            found = loops->any_non_finite(block, n * ITEM_BYTES[as], EXPONENTS[as]);
        }
    }
    if (found) __atomic_store_n(&job->found, 1, __ATOMIC_RELAXED);
}

EXPORT int tmon_non_finite(const struct tensor *t) {
    if (t->dtype > F16 && t->dtype != F64) return 0;
    struct finite_job job;
    make_view(&job.view, t, -1);
    job.parts = parts_for(t);
    job.found = 0;
    run_parts(finite_part, &job, job.parts, t->threads);
    return job.found;
}

/* ---- Range counts, comparisons and histograms ---- */

struct totals_job {
    struct view view, previous;
    const double *limits;
    int64_t parts;
    double totals[MAX_PARTS][4];
    int64_t bins[HISTOGRAM_BINS];
};

static void in_range_part(void *shared, int64_t part) {
    struct totals_job *job = shared;
    struct range range = share_of(job->view.count, BLOCK, part, job->parts);
    double buffer[BLOCK] __attribute__((aligned(64)));
    int64_t count = 0;
    for (int64_t at = range.start, n; at < range.stop; at += n) {
        n = smaller(BLOCK, range.stop - at);
        const double *block = fetch(&job->view, at, &n, F64, buffer);
        count += loops->count_between(block, n, job->limits[0], job->limits[1]);
    }
    job->totals[part][0] = (double)(count * job->view.repeat);
}

/* `limits` holds the two ends. */
EXPORT void tmon_in_range(const struct tensor *t, const double *limits, double *out) {
    struct totals_job job = {.limits = limits, .parts = parts_for(t)};
    make_view(&job.view, t, -1);
    run_parts(in_range_part, &job, job.parts, t->threads);
    for (int64_t part = 0; part < job.parts; part++) out[0] += job.totals[part][0];
}

static void compare_part(void *shared, int64_t part) {
    struct totals_job *job = shared;
    struct range range = share_of(job->view.count, BLOCK, part, job->parts);
    double buffers[2][BLOCK / 4] __attribute__((aligned(64))), totals[4] = {0};
    for (int64_t at = range.start, n; at < range.stop; at += n) {
        n = smaller(BLOCK / 4, range.stop - at);
        const double *now = fetch(&job->view, at, &n, F64, buffers[0]);
        const double *then = fetch(&job->previous, at, &n, F64, buffers[1]);
        loops->add_differences(now, then, n, job->limits[0], job->limits[1], totals);
    }
    memcpy(job->totals[part], totals, sizeof totals);
}

/* The tensors have one shape. `limits` holds rtol and atol. */
EXPORT void tmon_compare(const struct tensor *t, const struct tensor *previous, const double *limits,
                         double *out) {
    struct totals_job job = {.limits = limits, .parts = parts_for(t)};
    make_views(&job.view, &job.previous, t, previous);
    run_parts(compare_part, &job, job.parts, t->threads);
    for (int64_t part = 0; part < job.parts; part++)
        for (int i = 0; i < 4; i++) out[i] += job.totals[part][i];
}

static void histogram_part(void *shared, int64_t part) {
    struct totals_job *job = shared;
    struct range range = share_of(job->view.count, BLOCK, part, job->parts);
    double buffer[BLOCK] __attribute__((aligned(64)));
    /* Neighbours mostly share a bin, and one set of counters would make each wait for the last. */
    int64_t bins[4][HISTOGRAM_BINS] = {{0}};
    for (int64_t at = range.start, n; at < range.stop; at += n) {
        n = smaller(BLOCK, range.stop - at);
        const double *block = fetch(&job->view, at, &n, F64, buffer);
        for (int64_t i = 0; i < n; i++) {
            uint64_t magnitude = LOAD(uint64_t, block + i) << 1;
            int64_t exponent = (int64_t)(magnitude >> 53), bin = exponent - 1023 - LOWEST_EXPONENT;
            bin = bin < 0 ? 0 : smaller(bin, HISTOGRAM_BINS - 1);
            bins[i & 3][bin] += (magnitude != 0) & (exponent != 0x7ff);
        }
    }
    for (int bin = 0; bin < HISTOGRAM_BINS; bin++) {
        int64_t count = bins[0][bin] + bins[1][bin] + bins[2][bin] + bins[3][bin];
        if (count) __atomic_fetch_add(job->bins + bin, count, __ATOMIC_RELAXED);
    }
}

EXPORT void tmon_histogram(const struct tensor *t, double *out) {
    struct totals_job job = {.parts = parts_for(t)};
    make_view(&job.view, t, -1);
    run_parts(histogram_part, &job, job.parts, t->threads);
    for (int bin = 0; bin < HISTOGRAM_BINS; bin++) out[bin] = (double)(job.bins[bin] * job.view.repeat);
}

/* ---- Many tensors in one call ---- */

/* What Python sends for tensors of one dtype that are each one run of adjacent elements: `n` addresses
 * follow, then `n` counts. */
struct runs {
    int64_t n, dtype, threads, table[];
};

#define LARGE (1 << 16) /* as in native.py */

union run {
    struct tensor tensor;
    int64_t words[6];
};

static void describe_run(union run *run, const struct runs *runs, int64_t i) {
    int64_t count = runs->table[runs->n + i];
    int64_t words[] = {runs->table[i], runs->dtype, count < LARGE ? 1 : runs->threads, 1, count, 1};
    memcpy(run, words, sizeof words);
}

EXPORT void tmon_summaries(const struct runs *runs, double *out) {
    for (int64_t i = 0; i < runs->n; i++) {
        union run run;
        describe_run(&run, runs, i);
        tmon_summary(&run.tensor, out + i * SUMMARY_WIDTH);
    }
}

static double squares_of(const struct view *v, struct range range) {
    union { float floats[BLOCK]; double doubles[BLOCK]; } buffer __attribute__((aligned(64)));
    double total = 0;
    for (int64_t at = range.start, n; at < range.stop; at += n) {
        n = smaller(BLOCK, range.stop - at);
        if (v->dtype < F64) {
            const float *floats = fetch(v, at, &n, F32, buffer.floats);
            total += loops->sum_squares(floats, n);
        } else {
            const double *doubles = fetch(v, at, &n, F64, buffer.doubles);
            for (int64_t i = 0; i < n; i++) total += doubles[i] * doubles[i];
        }
    }
    return total;
}

static void squares_part(void *shared, int64_t part) {
    struct totals_job *job = shared;
    job->totals[part][0] = squares_of(&job->view, share_of(job->view.count, BLOCK, part, job->parts));
}

/* Each tensor's sum of squares, which is NaN or Inf only if the tensor holds one. */
EXPORT void tmon_squares(const struct runs *runs, double *out) {
    struct totals_job job;
    uint64_t mode = swap_fp_mode(DEFAULT_FP_MODE);
    for (int64_t i = 0; i < runs->n; i++) {
        union run run;
        describe_run(&run, runs, i);
        make_view(&job.view, &run.tensor, -1);
        job.parts = parts_for(&run.tensor);
        if (job.parts == 1) squares_part(&job, 0);
        else run_parts(squares_part, &job, job.parts, runs->threads);
        double total = 0;
        for (int64_t part = 0; part < job.parts; part++) total += job.totals[part][0];
        out[i] = total == INFINITY && !tmon_non_finite(&run.tensor) ? DBL_MAX : total;
    }
    swap_fp_mode(mode);
}

struct checksum_job {
    const char *data;
    int64_t count, parts;
    int item_bytes;
    uint32_t total;
};

static void checksum_part(void *shared, int64_t part) {
    struct checksum_job *job = shared;
    uint32_t sum = loops->checksum(job->data, job->item_bytes, share_of(job->count, BLOCK, part, job->parts));
    __atomic_fetch_add(&job->total, sum, __ATOMIC_RELAXED);
}

/* Each tensor's checksum. Only the width of the dtype matters. */
EXPORT void tmon_checksums(const struct runs *runs, double *out) {
    for (int64_t i = 0; i < runs->n; i++) {
        union run run;
        struct view view;
        describe_run(&run, runs, i);
        make_view(&view, &run.tensor, -1);
        struct checksum_job job = {view.data, view.count, parts_for(&run.tensor), ITEM_BYTES[view.dtype], 0};
        run_parts(checksum_part, &job, job.parts, runs->threads);
        out[i] = job.total;
    }
}

/* ---- The deciles of the rms along one dimension ---- */

struct rms_job {
    const float *data;
    int64_t outer, size, inner, parts;
    uint32_t *keys; /* the bits of each rms, which sort as the values do */
};

static void rms_part(void *shared, int64_t part) {
    struct rms_job *job = shared;
    struct range range = share_of(job->outer * job->inner, 16, part, job->parts);
    double squares[BLOCK] __attribute__((aligned(64))), share = 1 / (double)job->size;
    for (int64_t at = range.start, n; at < range.stop; at += n) {
        n = smaller(BLOCK, range.stop - at);
        if (job->inner == 1) {
            for (int64_t i = 0; i < n; i++)
                squares[i] = loops->sum_squares(job->data + (at + i) * job->size, job->size);
        } else {
            int64_t column = at % job->inner;
            const float *first = job->data + (at - column) * job->size + column;
            n = smaller(n, job->inner - column);
            memset(squares, 0, (size_t)n * sizeof *squares);
            for (int64_t row = 0; row < job->size; row++)
                loops->add_squares(first + row * job->inner, n, squares);
        }
        /* The high half of a double keeps 20 bits of the mean square, and spares a root for each. */
        for (int64_t i = 0; i < n; i++) {
            double mean_square = squares[i] * share;
            job->keys[at + i] = (uint32_t)((LOAD(uint64_t, &mean_square) + 0x80000000) >> 32);
        }
    }
}

/* Returns 0 if there is no memory. */
EXPORT int tmon_rms_deciles(const struct tensor *t, double *out) {
    struct rms_job job = {(const float *)(uintptr_t)t->address, t->layout[0], t->layout[1], t->layout[2],
                          parts_for(t), NULL};
    int64_t n = job.outer * job.inner;
    if (!(job.keys = malloc(2 * (size_t)n * sizeof *job.keys))) return 0;
    run_parts(rms_part, &job, job.parts, t->threads);
    uint32_t ranks[MOST_RANKS], found[MOST_RANKS];
    for (int i = 0; i < MOST_RANKS; i++) ranks[i] = (uint32_t)smaller(i * n / 10, n - 1);
    select_ranks(job.keys, job.keys + n, (uint32_t)n, ranks, MOST_RANKS, found);
    free(job.keys);
    for (int i = 0; i < MOST_RANKS; i++) {
        uint64_t bits = (uint64_t)found[i] << 32;
        out[i] = sqrt(LOAD(double, &bits));
    }
    return 1;
}
