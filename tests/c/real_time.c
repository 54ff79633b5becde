// Streams a model on a new thread that counts its allocations, and dies of any system call.
//
//     real_time MODEL TIME_AXIS...
//
// The inputs are zeros. It prints how many allocations, failures and frames there were.

#define _GNU_SOURCE
#include <faltung.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MOST = 8, LONGEST = 100, TURNS = 300 };

static _Thread_local int is_watched;
static int allocations, failures;
static size_t frames, input_count, output_count;
static int32_t axes[MOST];
static faltung_tensor inputs[MOST], outputs[MOST];
static faltung_stream *stream;
static faltung_stream_info info;

// These take the place of the C library's own, in faltung too.
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t), __libc_free(void *);
static void note(void) {
    if (is_watched) allocations++;
}
void *malloc(size_t size) { return note(), __libc_malloc(size); }
void *calloc(size_t count, size_t size) { return note(), __libc_calloc(count, size); }
void *realloc(void *old, size_t size) { return note(), __libc_realloc(old, size); }
int posix_memalign(void **to, size_t align, size_t size) {
    return note(), !(*to = __libc_memalign(align, size));
}
void free(void *memory) { note(), __libc_free(memory); }

static void check(faltung_status status) {
    if (status != FALTUNG_OK) fprintf(stderr, "%s\n", faltung_last_error()), exit(1);
}

static void forbid_system_calls(void) {
    struct sock_filter only_exit[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
    };
    struct sock_fprog program = {4, only_exit};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program)) {
        perror("seccomp"), exit(1);
    }
}

static void push(size_t length) {
    for (size_t i = 0; i < input_count; i++) {
        if (axes[i] != FALTUNG_CONTROL) inputs[i].shape[axes[i]] = length;
    }
    faltung_status status = faltung_stream_push(stream, inputs, input_count, outputs, output_count);
    failures += status != FALTUNG_OK;
    frames += outputs[0].shape[info.time_axes[0]];
}

static void *play(void *example_length) {
    forbid_system_calls();
    is_watched = 1;
    for (size_t turn = 0; turn < TURNS; turn++) push(turn % 3 ? turn * 37 % LONGEST : LONGEST);
    failures += faltung_stream_reset(stream) != FALTUNG_OK;
    // Every model takes a signal as long as its example.
    for (size_t left = *(size_t *)example_length, length; left; left -= length) {
        push(length = left < LONGEST ? left : LONGEST);
    }
    failures += faltung_stream_flush(stream, outputs, output_count) != FALTUNG_OK;
    push(LONGEST);
    return (void *)syscall(SYS_exit, 0);
}

int main(int argc, char **argv) {
    faltung_model *model;
    faltung_model_info model_info;
    check(faltung_model_load(argv[1], &model));
    check(faltung_model_describe(model, &model_info));
    input_count = (size_t)argc - 2, output_count = model_info.output_count;
    if (input_count != model_info.input_count || input_count + output_count > MOST) return 2;
    for (size_t i = 0; i < input_count; i++) {
        axes[i] = atoi(argv[2 + i]), inputs[i] = model_info.inputs[i];
        inputs[i].data = calloc(inputs[i].capacity *= LONGEST, 8);
    }
    size_t example_length = inputs[0].shape[axes[0]];
    check(faltung_stream_new(model, axes, input_count, LONGEST, &stream));
    check(faltung_stream_describe(stream, &info));
    for (size_t i = 0; i < output_count; i++) {
        outputs[i] = info.outputs[i], outputs[i].data = calloc(outputs[i].capacity, 8);
    }

    pthread_t thread;
    if (pthread_create(&thread, NULL, play, &example_length)) return 2;
    pthread_join(thread, NULL);
    printf("%d allocations, %d failures, %zu frames\n", allocations, failures, frames);
    return 0;
}
