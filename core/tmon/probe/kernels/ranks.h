/* Several order statistics at once, by radix selection: a few linear passes in place of a sort. */

#define RADIX_BITS 10
#define MOST_RANKS 11

/* Sets found[i] to the key at ranks[i] (rising) of the sorted keys. Scrambles `keys` and `scratch`. */
static void select_ranks(uint32_t *keys, uint32_t *scratch, uint32_t n, const uint32_t *ranks, int wanted,
                         uint32_t *found) {
    if (n <= 32) {
        for (uint32_t i = 0; i < n; i++) {
            uint32_t at = i;
            for (; at && scratch[at - 1] > keys[i]; at--) scratch[at] = scratch[at - 1];
            scratch[at] = keys[i];
        }
        for (int r = 0; r < wanted; r++) found[r] = scratch[ranks[r]];
        return;
    }
    uint32_t low = UINT32_MAX, high = 0;
    for (uint32_t i = 0; i < n; i++) {
        low = keys[i] < low ? keys[i] : low;
        high = keys[i] > high ? keys[i] : high;
    }
    if (low == high) {
        for (int r = 0; r < wanted; r++) found[r] = low;
        return;
    }
    int bits = 32 - __builtin_clz(high - low), shift = bits > RADIX_BITS ? bits - RADIX_BITS : 0;
    uint32_t counts[1 << RADIX_BITS] = {0};
    for (uint32_t i = 0; i < n; i++) counts[(keys[i] - low) >> shift]++;

    /* Only the buckets that hold a wanted rank are kept, each at its sorted place in `scratch`. */
    struct { uint32_t start, end; int first, wanted; } kept[MOST_RANKS + 1];
    uint8_t kept_as[1 << RADIX_BITS] = {0};
    int buckets = 0, r = 0;
    for (uint32_t bucket = 0, start = 0; r < wanted; start += counts[bucket++]) {
        if (ranks[r] >= start + counts[bucket]) continue;
        kept_as[bucket] = (uint8_t)++buckets;
        kept[buckets].start = kept[buckets].end = start;
        kept[buckets].first = r;
        while (r < wanted && ranks[r] < start + counts[bucket]) r++;
        kept[buckets].wanted = r - kept[buckets].first;
    }
    for (uint32_t i = 0; i < n; i++) {
        int k = kept_as[(keys[i] - low) >> shift];
        if (k) scratch[kept[k].end++] = keys[i];
    }
    for (int k = 1; k <= buckets; k++) {
        uint32_t start = kept[k].start, within[MOST_RANKS];
        for (r = 0; r < kept[k].wanted; r++) within[r] = ranks[kept[k].first + r] - start;
        select_ranks(scratch + start, keys + start, kept[k].end - start, within, kept[k].wanted,
                     found + kept[k].first);
    }
}
