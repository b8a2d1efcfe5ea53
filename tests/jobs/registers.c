// C code that notices any change to the state of its thread. waits.py runs it.

#include <errno.h>
#include <semaphore.h>
#include <signal.h>
#include <string.h>

volatile int released;

// Keeps patterns in the general and vector registers, MXCSR, the direction flag and the red zone until it is
// released. Returns 1 if one of them changed.
int spin(volatile int *released, long has_avx);
__asm__(
    ".intel_syntax noprefix\n"
    ".globl spin\n"
    "spin:\n"
    ".irp r, rbx, rbp, r12, r13, r14, r15; push \\r; .endr\n"
    "mov dword ptr [rsp - 8], 0x7f80; ldmxcsr [rsp - 8]\n"
    "mov qword ptr [rsp - 128], 77\n"
    ".set n, 100; .irp r, rbx, rcx, rdx, rbp, r8, r9, r10, r11, r12, r13, r14, r15\n"
    "mov \\r, n; .set n, n + 1; .endr\n"
    ".irp i, 0, 7, 15; movq xmm\\i, rbx; .endr\n"
    "test rsi, rsi; jz 0f; vinsertf128 ymm7, ymm7, xmm0, 1\n"
    "0: std\n"
    "1:\n"
    ".set n, 100; .irp r, rbx, rcx, rdx, rbp, r8, r9, r10, r11, r12, r13, r14, r15\n"
    "cmp \\r, n; jne 3f; .set n, n + 1; .endr\n"
    ".irp i, 0, 7, 15; movq rax, xmm\\i; cmp rax, rbx; jne 3f; .endr\n"
    "test rsi, rsi; jz 2f; vextractf128 xmm1, ymm7, 1; movq rax, xmm1; cmp rax, rbx; jne 3f\n"
    "2: stmxcsr [rsp - 16]; cmp dword ptr [rsp - 16], 0x7f80; jne 3f\n"
    "cmp qword ptr [rsp - 128], 77; jne 3f\n"
    "pushfq; pop rax; test eax, 0x400; jz 3f\n"
    "cmp dword ptr [rdi], 0; je 1b\n"
    "xor eax, eax; jmp 4f\n"
    "3: mov eax, 1\n"
    "4: cld; mov dword ptr [rsp - 8], 0x1f80; ldmxcsr [rsp - 8]\n"
    ".irp r, r15, r14, r13, r12, rbp, rbx; pop \\r; .endr\n"
    "ret\n"
    ".att_syntax\n");

// Stands in for a function that the detour calls, and spoils all that a function may.
int spoil(void) {
    volatile char deep[32768];
    unsigned flags = 0x1fbf;
    for (unsigned i = 0; i < sizeof deep; i++) deep[i] = 1;
    errno = EDOM;
    if (__builtin_cpu_supports("avx")) __asm__ volatile("vzeroall");
    __asm__ volatile("pxor %%xmm0, %%xmm0; ldmxcsr %0" : : "m"(flags) : "xmm0");
    return 1;
}

// Stands in for one that never returns.
int deadlock(void) {
    sem_t never;
    sem_init(&never, 0, 0);
    __asm__ volatile("pxor %%xmm0, %%xmm0" : : : "xmm0");
    return sem_wait(&never);
}

int hold_registers(void) {
    errno = ENOTTY;
    return spin(&released, __builtin_cpu_supports("avx")) || errno != ENOTTY;
}

static int harmed;
static char stacks[2][24576];

static void handler(int number) { harmed = hold_registers(); }

// The same in a signal handler, on a small alternate stack that has a canary below it.
int hold_registers_in_a_handler(void) {
    stack_t alternate = {.ss_sp = stacks[1], .ss_size = sizeof stacks[1]}, after;
    struct sigaction action = {.sa_handler = handler, .sa_flags = SA_ONSTACK};
    sigaltstack(&alternate, 0);
    sigaction(SIGUSR2, &action, 0);
    raise(SIGUSR2);
    sigaltstack(0, &after);
    return harmed || memchr(stacks[0], 1, sizeof stacks[0]) || after.ss_sp != stacks[1] || after.ss_flags;
}
