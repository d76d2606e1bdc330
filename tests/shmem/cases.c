/* Usage: cases NAME   One way for a job to start or end, which ./endings judges from outside. PE 1 misbehaves. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <shmem.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static const char *wanted;
static long *block, word, lock, sync_array[SHMEM_SYNC_SIZE], array[4];
static const long constant = 1;
static char huge[1 << 30];
static int me;

static int is(const char *name) { return strcmp(name, wanted) == 0; }

static void misuse(void) {
    long on_stack = 0;
    shmem_ctx_t ctx;
    if (is("bad-pe")) shmem_long_p(&word, 1, shmem_n_pes());
    if (is("negative-pe")) shmem_long_atomic_fetch(&word, -1);
    if (is("not-symmetric")) shmem_putmem(&on_stack, &word, 8, 0);
    if (is("beyond")) shmem_long_get(&on_stack, block, SIZE_MAX / 4, 0);
    if (is("constant")) shmem_long_atomic_inc((long *)&constant, 0);
    if (is("misaligned")) shmem_long_atomic_inc((long *)(void *)((char *)array + 4), 0);
    if (is("null")) shmem_getmem(NULL, block, 8, shmem_n_pes() - 1);
    if (is("long-double")) shmem_longdouble_g((long double *)(void *)block, 77);
    if (is("bad-comparison")) shmem_long_wait_until(&word, 99, 0);
    if (is("wait-on-stack")) shmem_long_wait_until(&on_stack, SHMEM_CMP_EQ, 1);
    if (is("bad-signal")) shmem_putmem_signal(block, &word, 8, (uint64_t *)array, 1, 9, 0);
    if (is("bad-stride")) shmem_long_iput(array, array, 0, 1, 2, 0);
    if (is("bad-free")) shmem_free(block + 1);
    if (is("bad-root")) shmem_broadcastmem(SHMEM_TEAM_WORLD, block, block, 8, 9);
    if (is("invalid-team")) shmem_team_sync(SHMEM_TEAM_INVALID);
    if (is("not-in-set")) shmem_barrier(0, 0, 1, sync_array);
    if (is("dead-context")) shmem_ctx_create(0, &ctx), shmem_ctx_destroy(ctx), shmem_ctx_long_p(ctx, &word, 1, 0);
    if (is("lock-twice")) shmem_set_lock(&lock), shmem_set_lock(&lock);
    if (is("lock-not-held")) shmem_clear_lock(&lock);
    if (is("segfault")) raise(SIGSEGV);
    if (is("killed")) raise(SIGKILL);
    if (is("status")) exit(7);
    if (is("vanish")) _exit(0);
    if (is("leave-early")) shmem_finalize(), exit(0);
}

static long kib(const char *field) {
    char line[256];
    long value = -1;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status))
        if (strncmp(line, field, strlen(field)) == 0) value = atol(line + strlen(field));
    fclose(status);
    return value;
}

/* What the memory files hold, which is more than the process has mapped if anything committed them. */
static long file_kib(void) {
    char command[128];
    long blocks = -1;
    snprintf(command, sizeof command, "stat -Lc %%b /proc/%d/fd/* 2>/dev/null | sort -n | tail -1", getpid());
    FILE *output = popen(command, "r");
    if (fscanf(output, "%ld", &blocks) != 1) abort();
    pclose(output);
    return blocks / 2;
}

static int untouched_memory_is_free(void) {
    char *most = shmem_calloc(3, 1 << 30);
    shmem_char_p(&most[3L << 29], 1, 0), shmem_char_p(&huge[1 << 29], 2, 0);
    shmem_barrier_all();
    const pid_t child = fork();
    if (child == 0) _exit(kib("RssAnon:") > 32 << 10);
    int status;
    waitpid(child, &status, 0);
    return status == 0 && kib("VmHWM:") < 48 << 10 && file_kib() < 8 << 10 && (me != 0 || most[3L << 29] + huge[1 << 29] == 3);
}

static int locks_nest(void) {
    if (me == 0) shmem_set_lock(&lock), shmem_set_lock(&lock), word = shmem_test_lock(&lock);
    for (int depth = 3; depth >= 0; depth--) {
        shmem_barrier_all();
        if (me == 1 && shmem_test_lock(&lock) != (depth > 0)) return 0;
        shmem_barrier_all();
        if (me == 0 && depth > 0) shmem_clear_lock(&lock);
    }
    return word == 0;
}

static int teams_run_out(void) {
    static shmem_team_t teams[5000];
    int count = 0;
    while (count < 5000 && shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, 1, NULL, 0, &teams[count]) == 0) count++;
    shmem_team_destroy(teams[0]);
    return count > 4000 && count < 5000 && shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, 1, NULL, 0, teams) == 0;
}

static int waiting_is_cheap(void) {
    struct rusage usage;
    if (me == 0) sleep(1);
    shmem_barrier_all();
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_utime.tv_sec + usage.ru_stime.tv_sec == 0 && usage.ru_utime.tv_usec + usage.ru_stime.tv_usec < 400000;
}

/* It counts in a variable while the library starts, and on its stack. */
static volatile long counted, stop;
static void *count(void *unused) {
    long expected = 0;
    for (; !stop; expected++) counted++;
    return counted == expected ? unused : &word;
}

static int a_thread_loses_no_store(void) {
    pthread_t thread;
    void *failed;
    pthread_create(&thread, NULL, count, NULL);
    while (counted == 0) sched_yield();
    shmem_init();
    stop = 1;
    pthread_join(thread, &failed);
    return !failed;
}

static void *read_on(void *unused) { return getchar() == EOF ? unused : &word; }

/* It holds the standard input for ever. */
static void start_reader(void) {
    int ends[2];
    pthread_t thread;
    if (pipe(ends) || dup2(ends[0], 0) || pthread_create(&thread, NULL, read_on, NULL)) abort();
}

static void wait_for_the_others(void) { shmem_barrier_all(); }

/* The other thread's put must get through, though PE 1 comes to no broadcast before it has. */
static void *put_later(void *unused) {
    usleep(300000);
    shmem_long_atomic_set(&word, 1, 1);
    return unused;
}

static int a_root_does_not_run_away(void) {
    pthread_t thread;
    me == 0 ? pthread_create(&thread, NULL, put_later, NULL) : (shmem_wait_until(&word, SHMEM_CMP_EQ, 1), 0);
    for (int i = 0; i < 5000; i++) shmem_long_broadcast(SHMEM_TEAM_WORLD, array, &constant, 1, 0);
    return (me != 0 || pthread_join(thread, NULL) == 0) && array[0] == 1;
}

static int a_plug_in_uses_our_library(const char *file) {
    shmem_long_p(&word, 0, 1 - me), shmem_barrier_all();
    ((void (*)(long *, int))(uintptr_t)dlsym(dlopen(file, RTLD_NOW), "plug_in"))(&word, 1 - me);
    shmem_barrier_all();
    return word == 42;
}

static void tidy_up(void) { usleep(me == 1 ? 600000 : 300000), shmem_free(block), printf("handler %d\n", me), shmem_finalize(); }

int main(int argc, char **argv) {
    wanted = argc > 1 ? argv[1] : "";
    if (is("before-init")) shmem_barrier_all();
    if (is("early-thread")) return !a_thread_loses_no_store();
    int status;
    if (is("fork-first") && fork() != 0) return wait(&status) < 0 || status != 0;
    if (is("global-exit")) atexit(tidy_up);
    shmem_init();
    me = shmem_my_pe();
    if (is("heap")) return !shmem_malloc(strtoull(argv[2], NULL, 10));
    block = shmem_malloc(sizeof *block);

    if (is("sparse")) return !untouched_memory_is_free();
    if (is("nested-locks")) return !locks_nest();
    if (is("many-teams")) return !teams_run_out();
    if (is("idle")) return !waiting_is_cheap();
    if (is("run-ahead")) return !a_root_does_not_run_away();
    if (is("plug-in")) return !a_plug_in_uses_our_library(argv[2]);
    if (is("child-job")) return system("./cases") == 0;
    if (is("fork")) return fork() < 0;
    if (is("print")) printf("%70000s\n", ""), fflush(stdout);
    if (is("one-fails")) return me == 0 ? puts("last words") < 0 : (sleep(1), 4);
    if (is("reader-at-exit")) return start_reader(), usleep(100000);
    if (is("hindered-exit")) {
        start_reader(), atexit(wait_for_the_others);
        printf("unflushed %d\n", me), usleep(100000);
        if (me == 1) shmem_global_exit(6);
        for (;;) pause();
    }
    if (is("mismatch")) shmem_long_sum_reduce(SHMEM_TEAM_WORLD, array, array, 1 + (size_t)me);
    if (is("global-exit")) {
        printf("unflushed %d\n", me);
        shmem_barrier_all();
        if (me == 1 || (argc > 3 && me == 2)) shmem_global_exit(atoi(argv[2]));
        for (;;) pause();
    }
    if (is("forever")) printf("%d\n", getpid()), fflush(stdout), shmem_wait_until(&word, SHMEM_CMP_EQ, 1);
    shmem_p(block, me, (me + 1) % shmem_n_pes());
    shmem_p(&word, me + 1, (me + 1) % shmem_n_pes());
    shmem_barrier_all();
    if (me == 1) misuse();
    shmem_barrier_all();
    if (is("leave-early")) shmem_barrier_all();
    if (is("no-finalize") || word != *block + 1) return word != *block + 1;
    shmem_finalize();
    if (is("after-finalize") && me == 1) shmem_quiet();
    if (is("late-failure")) return me == 1 ? 5 : (usleep(200000), puts("last words") < 0);
    return shmem_my_pe() != me;
}
