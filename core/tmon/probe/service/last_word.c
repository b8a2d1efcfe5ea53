/* Says how the process ended, when Python no longer can: its exit code, or the signal that kills it.
 *
 * last_word.py gives it a finished line for each outcome, and the files to write one to. It uses no Python,
 * and in a signal handler only calls that are safe there. The process then ends just as it would have.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { CODES = 256, SIGNALS = 32, WIDTH = 128, PLACES = 2 };

static const int fatal[] = {SIGTERM, SIGHUP, SIGSEGV, SIGBUS, SIGABRT, SIGFPE, SIGILL};
static char lines[CODES + SIGNALS][WIDTH];
static volatile pid_t owner; /* 0 while we are not wanted. A forked child is not its parent. */
static volatile struct place {
    int open, fd;
    off_t offset; /* Negative to append. */
    dev_t device;
    ino_t inode;
} places[PLACES];

static void say(int outcome) {
    if (owner != getpid()) return;
    owner = 0;
    const char *line = lines[outcome];
    for (volatile struct place *place = places; place < places + PLACES; place++) {
        struct stat now;
        /* The job may have closed our descriptor, and its number may be that of its own file by now. */
        if (!place->open || fstat(place->fd, &now) || now.st_dev != place->device || now.st_ino != place->inode)
            continue;
        if (place->offset < 0)
            (void)!write(place->fd, line, strlen(line));
        else
            (void)!pwrite(place->fd, line, strlen(line), place->offset);
    }
}

static void on_process_exit(int status, void *unused) {
    (void)unused;
    say(status & 0xff);
}

static void on_signal(int number);

static int is_ours(int number) {
    struct sigaction current;
    return !sigaction(number, NULL, &current) && current.sa_handler == on_signal;
}

static void on_signal(int number) {
    int saved = errno;
    /* A handler that was installed over ours may call it. The job then decides whether a request to stop is fatal. */
    if (is_ours(number) || (number != SIGTERM && number != SIGHUP)) {
        say(CODES + number);
        signal(number, SIG_DFL);
        raise(number); /* It is blocked until we return, so a core shows the place where it first struck. */
    }
    errno = saved;
}

void tmon_set_line(int outcome, const char *line) {
    if (outcome >= 0 && outcome < CODES + SIGNALS) strncpy(lines[outcome], line, WIDTH - 1);
}

/* A negative descriptor clears the place. */
void tmon_set_place(int index, int fd, long offset) {
    struct stat file;
    places[index].open = 0;
    if (fd < 0 || fstat(fd, &file)) return;
    places[index] = (struct place){0, fd, offset, file.st_dev, file.st_ino};
    places[index].open = 1;
}

/* Takes only the signals that nobody handles. Process 1 takes none, since without a handler it ignores them. */
void tmon_arm(void) {
    static int registered;
    if (!registered) registered = !on_exit(on_process_exit, NULL);
    owner = getpid();
    struct sigaction current, ours = {.sa_handler = on_signal, .sa_flags = SA_ONSTACK | SA_RESTART};
    for (size_t i = 0; i < sizeof fatal / sizeof *fatal && owner != 1; i++)
        if (!sigaction(fatal[i], NULL, &current) && current.sa_handler == SIG_DFL) sigaction(fatal[i], &ours, NULL);
}

void tmon_disarm(void) {
    owner = 0;
    for (size_t i = 0; i < sizeof fatal / sizeof *fatal; i++)
        if (is_ours(fatal[i])) signal(fatal[i], SIG_DFL);
}

void tmon_say_exit(int status) { say(status & 0xff); }
