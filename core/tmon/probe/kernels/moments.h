/* Statistics of a run of values, in a form that merges without losing accuracy. */

/* Squares of float64 values leave the range, so extreme blocks are held in units of 2^(600 * tier). */
#define TIER_UP 0x1p600
#define TIER_DOWN 0x1p-600
#define TIER_EDGE 0x1p400

struct moments {
    int64_t finite, negative, positive, nan, neg_inf, pos_inf;
    double min, max;
    int tier;
    double mean, abs_sum, m2; /* m2 is the sum of squared distances from the mean */
};

static const struct moments NO_MOMENTS = {.min = INFINITY, .max = -INFINITY, .tier = -1};

static double unit_of(int tier) { return tier > 0 ? TIER_UP : tier < 0 ? TIER_DOWN : 1; }

static inline void raise_tier(struct moments *m, int tier) {
    for (; m->tier < tier; m->tier++) {
        m->mean *= TIER_DOWN;
        m->abs_sum *= TIER_DOWN;
        m->m2 = m->m2 * TIER_DOWN * TIER_DOWN;
    }
}

static inline void merge(struct moments *into, struct moments part) {
    into->nan += part.nan;
    into->neg_inf += part.neg_inf;
    into->pos_inf += part.pos_inf;
    if (!part.finite) return;
    raise_tier(into, part.tier);
    raise_tier(&part, into->tier);
    double share = (double)part.finite / (double)(into->finite + part.finite);
    double gap = part.mean - into->mean;
    into->mean += gap * share;
    into->m2 += part.m2 + gap * gap * share * (double)into->finite;
    into->abs_sum += part.abs_sum;
    into->finite += part.finite;
    into->negative += part.negative;
    into->positive += part.positive;
    if (part.min < into->min) into->min = part.min;
    if (part.max > into->max) into->max = part.max;
}

/* The fields of summary.py's Summary, for a tensor that holds each value `repeat` times. */
static void write_summary(const struct moments *m, int64_t repeat, double *out) {
    int64_t counts[] = {
        m->finite + m->nan + m->neg_inf + m->pos_inf,
        m->negative, m->finite - m->negative - m->positive, m->positive, m->nan, m->neg_inf, m->pos_inf,
    };
    for (int i = 0; i < 7; i++) out[i] = (double)(counts[i] * repeat);
    for (int i = 7; i < 12; i++) out[i] = NAN;
    if (!m->finite) return;
    double n = (double)m->finite, unit = unit_of(m->tier);
    out[7] = m->min;
    out[8] = m->max;
    out[9] = m->mean * unit;
    out[10] = m->min < m->max ? sqrt(m->m2 / (n - 1 / (double)repeat)) * unit : 0;
    out[11] = m->abs_sum / n * unit;
}

/* summary.py's CHANNEL_STATS for one channel, `pitch` apart. */
static void write_channel(const struct moments *m, double *out, int64_t pitch) {
    double n = (double)m->finite, unit = unit_of(m->tier);
    double stats[] = {
        (double)m->positive / n, m->abs_sum / n * unit, m->mean * unit,
        sqrt(m->mean * m->mean + m->m2 / n) * unit, m->min, m->max,
    };
    for (int i = 0; i < 6; i++) out[i * pitch] = m->finite ? stats[i] : NAN;
}
