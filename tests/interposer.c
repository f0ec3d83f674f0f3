// Preloaded into a process, to see what a function asks of the system. For glibc.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static __thread __attribute__((tls_model("initial-exec"))) long calls;

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void*, size_t);
void *__libc_memalign(size_t, size_t), __libc_free(void*);

void* malloc(size_t size) { return calls++, __libc_malloc(size); }
void* calloc(size_t count, size_t size) { return calls++, __libc_calloc(count, size); }
void* realloc(void* block, size_t size) { return calls++, __libc_realloc(block, size); }
void* aligned_alloc(size_t to, size_t size) { return calls++, __libc_memalign(to, size); }
void free(void* block) { calls++, __libc_free(block); }

int posix_memalign(void** block, size_t to, size_t size) {
    return (*block = aligned_alloc(to, size)) ? 0 : 12;
}

// Taking the GIL comes through here too.
int pthread_mutex_lock(pthread_mutex_t* mutex) {
    static int (*real)(pthread_mutex_t*);
    if (!real) real = dlsym(RTLD_NEXT, "pthread_mutex_lock");
    return calls++, real(mutex);
}

// How often a hundred runs allocate, free or lock; -1 if one fails.
long count_calls(int (*run)(void*), void* context) {
    const long before = calls;
    for (int i = 0; i < 100; i++)
        if (run(context)) return -1;
    return calls - before;
}

// Runs it in a child that any system call kills. 0: it lived. 1: it died. -1: no seccomp here.
int makes_system_calls(int (*run)(void*), void* context) {
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL),
    };
    struct sock_fprog program = {sizeof filter / sizeof *filter, filter};
    const pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_DUMPABLE, 0);  // so that it leaves no core file
        if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)) _exit(2);
        if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program)) _exit(2);
        _exit(count_calls(run, context) < 0);
    }
    int status;
    waitpid(child, &status, 0);
    return WIFEXITED(status) && WEXITSTATUS(status) == 2 ? -1 : status != 0;
}

int ask_for_the_parent(void* unused) { return getppid() < 0; }
