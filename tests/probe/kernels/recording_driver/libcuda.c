/* A CUDA driver with no GPU behind it. It notes each kernel that is loaded, and each launch with its grid,
 * stream and first arguments. The test adds every other function that Triton links to, as one that succeeds. */

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int arguments_to_note; /* set by the caller before a launch, since a driver learns it from the kernel's code */

static void note(const char *line) {
    FILE *log = fopen(getenv("CUDA_CALLS"), "a");
    fprintf(log, "%s\n", line);
    fclose(log);
}

int cuModuleLoadData(void **module, const char *image) {
    note(memcmp(image, "\177ELF", 4) ? "load not-a-cubin" : "load cubin");
    *module = malloc(1);
    return 0;
}

int cuModuleGetFunction(const char **function, void *module, const char *name) {
    *function = strdup(name);
    return 0;
}

int cuLaunchKernel(const char *function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned block_y,
                   unsigned block_z, unsigned shared_bytes, void *stream, int64_t **arguments, void **extra) {
    char line[1024];
    int at = sprintf(line, "launch %s %u %u %u %u %ld", function, x, y, z, threads, (long)stream);
    for (int i = 0; i < arguments_to_note; i++) at += sprintf(line + at, " %ld", (long)*arguments[i]);
    note(line);
    return 0;
}

struct config {
    unsigned grid[3], block[3], shared_bytes;
    void *stream;
};

int cuLaunchKernelEx(const struct config *c, const char *function, int64_t **arguments, void **extra) {
    return cuLaunchKernel(function, c->grid[0], c->grid[1], c->grid[2], c->block[0], c->block[1], c->block[2],
                          c->shared_bytes, c->stream, arguments, extra);
}

/* Answers that a caller goes on to use. */
int cuCtxGetCurrent(void **context) { *context = &arguments_to_note; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = 1 << 16; return 0; }
int cuFuncGetAttribute(int *value, int attribute, void *function) { *value = 1024; return 0; }
int cuDriverGetVersion(int *version) { *version = 12080; return 0; }
