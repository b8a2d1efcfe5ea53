/* Runs the parts of a job on torch's own OpenMP threads, under default floating-point settings.
 *
 * Threads of our own would compete with torch's workers, which spin between ops. Python hands us the
 * entry point of the runtime that torch has loaded, so this library links to none. */

#define MAX_PARTS 64

typedef void (*parallel_fn)(void (*)(void *), void *, unsigned, unsigned);
static parallel_fn openmp_parallel;

/* torch.set_flush_denormal() would make subnormals count as zeros. Putting the register back also
 * hides the exception flags that we raise. */
#if defined(__x86_64__)
static inline uint64_t swap_fp_mode(uint64_t mode) {
    uint32_t old, new = (uint32_t)mode;
    __asm__ volatile("stmxcsr %0\n\tldmxcsr %1" : "=m"(old) : "m"(new) : "memory");
    return old;
}
#define DEFAULT_FP_MODE 0x1f80
#elif defined(__aarch64__)
static inline uint64_t swap_fp_mode(uint64_t mode) {
    uint64_t old;
    __asm__ volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(old) : "r"(mode) : "memory");
    return old;
}
#define DEFAULT_FP_MODE 0
#else
static inline uint64_t swap_fp_mode(uint64_t mode) { return mode; }
#define DEFAULT_FP_MODE 0
#endif

typedef void (*part_fn)(void *job, int64_t part);

struct team {
    part_fn work;
    void *job;
    int64_t parts, next;
};

static void team_member(void *shared) {
    struct team *team = shared;
    uint64_t mode = swap_fp_mode(DEFAULT_FP_MODE);
    for (int64_t part; (part = __atomic_fetch_add(&team->next, 1, __ATOMIC_RELAXED)) < team->parts;)
        team->work(team->job, part);
    swap_fp_mode(mode);
}

static void run_parts(part_fn work, void *job, int64_t parts, int64_t threads) {
    struct team team = {work, job, parts, 0};
    /* Always the job's whole team: libgomp ends the threads that a smaller one leaves out. */
    if (openmp_parallel && threads > 1 && parts > 1)
        openmp_parallel(team_member, &team, (unsigned)threads, 0);
    else
        team_member(&team);
}

struct range {
    int64_t start, stop;
};

/* Part `part` of `count` items, cut at multiples of `grain`. */
static struct range share_of(int64_t count, int64_t grain, int64_t part, int64_t parts) {
    int64_t each = ((count + grain - 1) / grain + parts - 1) / parts * grain;
    return (struct range){smaller(count, part * each), smaller(count, (part + 1) * each)};
}
