/* A strided tensor, reduced to the fewest dimensions that visit its memory in order. */

/* The order of native.py's DTYPES. Those before F64 are exact as floats. */
enum dtype { F32, BF16, F16, BOOL, U8, I8, I16, F64, I32, I64 };
static const int ITEM_BYTES[] = {4, 2, 2, 1, 1, 1, 2, 8, 4, 8};

/* Dimensions of size 1 are dropped, and 63 larger ones would hold more than 2^63 elements. */
#define MAX_DIMS 64

/* What Python sends: `ndim` sizes follow, then `ndim` strides in elements. */
struct tensor {
    int64_t address, dtype, threads, ndim, layout[];
};

struct view {
    const char *data;
    int dtype, ndim;
    int64_t count;                            /* elements that the view visits */
    int64_t repeat;                           /* how often the tensor holds each of them */
    int64_t size[MAX_DIMS], stride[MAX_DIMS]; /* innermost first, strides in bytes */
};

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static int64_t stride_bytes(const struct tensor *t, int64_t dim) {
    return t->layout[t->ndim + dim] * ITEM_BYTES[t->dtype];
}

static void start_view(struct view *v, const struct tensor *t) {
    v->data = (const char *)(uintptr_t)t->address;
    v->dtype = (int)t->dtype;
    v->ndim = 0;
    v->count = v->repeat = 1;
    v->size[0] = 1;
    v->stride[0] = ITEM_BYTES[t->dtype];
}

static int continues(const struct view *v, int64_t stride) {
    return v->ndim && stride == v->size[v->ndim - 1] * v->stride[v->ndim - 1];
}

static void add_dim(struct view *v, int64_t size, int64_t stride, int merge) {
    if (merge) {
        v->size[v->ndim - 1] *= size;
    } else {
        v->size[v->ndim] = size;
        v->stride[v->ndim++] = stride;
    }
    v->count *= size;
}

/* The dimensions larger than 1, but for `skip`, by rising stride. Returns -1 for an empty tensor. */
static int order_dims(const struct tensor *t, int64_t skip, int64_t *order) {
    int n = 0;
    for (int64_t d = 0; d < t->ndim; d++)
        if (d != skip && t->layout[d] == 0) return -1;
    for (int64_t d = t->ndim - 1; d >= 0; d--) {
        if (d == skip || t->layout[d] == 1) continue;
        int at = n++;
        for (; at && stride_bytes(t, order[at - 1]) > stride_bytes(t, d); at--) order[at] = order[at - 1];
        order[at] = d;
    }
    return n;
}

/* Every dimension but `skip` (-1 for none), in no particular logical order. */
static void make_view(struct view *v, const struct tensor *t, int64_t skip) {
    int64_t order[MAX_DIMS];
    int n = order_dims(t, skip, order);
    start_view(v, t);
    if (n < 0) v->count = 0;
    for (int i = 0; i < n; i++) {
        int64_t size = t->layout[order[i]], stride = stride_bytes(t, order[i]);
        if (stride == 0) v->repeat *= size;
        else add_dim(v, size, stride, continues(v, stride));
    }
    if (!v->ndim) v->ndim = 1;
}

/* Views of two tensors of one shape that visit matching elements together. */
static void make_views(struct view *v, struct view *w, const struct tensor *s, const struct tensor *t) {
    int64_t order[MAX_DIMS];
    int n = order_dims(s, -1, order);
    start_view(v, s);
    start_view(w, t);
    if (n < 0) v->count = w->count = 0;
    for (int i = 0; i < n; i++) {
        int64_t size = s->layout[order[i]], a = stride_bytes(s, order[i]), b = stride_bytes(t, order[i]);
        int merge = continues(v, a) && continues(w, b);
        add_dim(v, size, a, merge);
        add_dim(w, size, b, merge);
    }
    if (!v->ndim) v->ndim = w->ndim = 1;
}

/* The byte offset of element `position`, and its index along each dimension. */
static inline int64_t locate(const struct view *v, int64_t position, int64_t *index) {
    int64_t offset = 0;
    int d = 0;
    for (; d < v->ndim - 1; d++) {
        index[d] = position % v->size[d];
        position /= v->size[d];
        offset += index[d] * v->stride[d];
    }
    index[d] = position;
    return offset + position * v->stride[d];
}

/* Moves `steps` along the innermost dimension, at most to its end, and returns the new offset. */
static inline int64_t advance(const struct view *v, int64_t offset, int64_t *index, int64_t steps) {
    offset += steps * v->stride[0];
    index[0] += steps;
    for (int d = 0; d < v->ndim - 1 && index[d] == v->size[d]; d++) {
        offset += v->stride[d + 1] - v->size[d] * v->stride[d];
        index[d] = 0;
        index[d + 1]++;
    }
    return offset;
}
