// Every mistake gets its status and a message, and leaves the model and the stream usable.
// It takes the amplifier of examples/train_amplifier.py.

#include <faltung.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(holds) \
    ((holds) ? (void)0 : (fprintf(stderr, "%d: %s\n", __LINE__, faltung_last_error()), exit(1)))
#define OK(call) REQUIRE((call) == FALTUNG_OK)
#define FAILS(call, status, words) \
    REQUIRE((call) == (status) && strstr(faltung_last_error(), words))
#define INVALID(call, words) FAILS(call, FALTUNG_INVALID_ARGUMENT, words)

enum { LENGTH = 40 };
static float signal[LENGTH], knob = 0.5f, whole[LENGTH];
static const faltung_tensor INPUTS[] = {
    {signal, LENGTH, FALTUNG_FLOAT32, 3, {1, 1, LENGTH}},
    {&knob, 1, FALTUNG_FLOAT32, 2, {1, 1}},
};

static faltung_model *load(const char *path) {
    static char bytes[1 << 16];
    faltung_model *model;
    FILE *file = fopen(path, "rb");
    // One byte in, so that it is not aligned.
    char *data = bytes + 1;
    size_t size = fread(data, 1, sizeof bytes - 1, file);
    fclose(file);

    INVALID(faltung_model_load(NULL, &model), "path is a null");
    INVALID(faltung_model_load(path, NULL), "model is a null");
    FAILS(faltung_model_load("no such file", &model), FALTUNG_INVALID_FILE, "no such file");
    INVALID(faltung_model_load_memory(NULL, size, &model), "data is a null");
    INVALID(faltung_model_load_memory(data, (size_t)-1, &model), "cannot have");
    for (size_t cut = 0; cut < size; cut += size / 17) {
        FAILS(faltung_model_load_memory(data, cut, &model), FALTUNG_INVALID_FILE, "not a complete");
        REQUIRE(model == NULL);
    }
    for (size_t at = 0; at < size; at += size / 53) {
        data[at] ^= 64;
        FAILS(faltung_model_load_memory(data, size, &model), FALTUNG_INVALID_FILE, " ");
        data[at] ^= 64;
    }
    OK(faltung_model_load_memory(data, size, &model));
    memset(bytes, 0, sizeof bytes);
    return model;
}

// Tries each mistake in the tensors on a run or on a push.
#define WITH_BAD_TENSORS(function, object)                                      \
    do {                                                                        \
        float room[LENGTH];                                                     \
        faltung_tensor in[2], out, good = {room, LENGTH, FALTUNG_FLOAT32, 0, {0}}; \
        for (int mistake = 0; mistake < 11; mistake++) {                        \
            memcpy(in, INPUTS, sizeof in), out = good;                          \
            const char *words = spoil(mistake, in, &out);                       \
            INVALID(function(object, in, 2, &out, 1), words);                   \
        }                                                                       \
        INVALID(function(NULL, INPUTS, 2, &good, 1), "is a null");              \
        INVALID(function(object, NULL, 2, &good, 1), "inputs is a null");       \
        INVALID(function(object, INPUTS, 2, NULL, 1), "outputs is a null");     \
        INVALID(function(object, INPUTS, 1, &good, 1), "2 inputs, but got 1");  \
        INVALID(function(object, INPUTS, 2, &good, 9), "1 outputs, but got 9"); \
    } while (0)

// Gives words of the message that the mistake must get.
static const char *spoil(int mistake, faltung_tensor *in, faltung_tensor *out) {
    switch (mistake) {
        case 0: return in[0].data = NULL, "input 0 has a null";
        case 1: return in[0].data = (char *)signal + 1, "not aligned";
        case 2: return in[1].dtype = FALTUNG_INT64, "input 1 must be float32";
        case 3: return in[1].dtype = 99, "has dtype 99";
        case 4: return in[0].rank = 1000, "3 dimensions";
        case 5: return in[0].shape[2] = LENGTH + 1, "room for 40";
        case 6: return in[0].shape[1] = in[0].shape[2] = (size_t)-1 / 2 + 1, "room for 40";
        case 7: return in[0].shape[1] = 2, in[0].shape[2] = 5, "2, 5";
        case 8: return out->data = NULL, "output 0 has a null";
        case 9: return out->dtype = FALTUNG_FLOAT64, "output 0 must be float32";
        default: return out->capacity = LENGTH - 1, "39";
    }
}

static void run(const faltung_model *model) {
    faltung_model_info info;
    INVALID(faltung_model_describe(NULL, &info), "model is a null");
    INVALID(faltung_model_describe(model, NULL), "info is a null");
    OK(faltung_model_describe(model, &info));
    REQUIRE(info.input_count == 2 && info.inputs[1].rank == 2 && info.inputs[0].shape[2] == 64);
    REQUIRE(info.output_count == 1 && info.outputs[0].capacity == 64);

    WITH_BAD_TENSORS(faltung_model_run, model);
    faltung_tensor out = {NULL, 0, FALTUNG_FLOAT32, 0, {0}};
    INVALID(faltung_model_run(model, INPUTS, 2, &out, 1), "room for 0");
    REQUIRE(out.rank == 3 && out.shape[2] == LENGTH);
    out.data = whole, out.capacity = LENGTH;
    OK(faltung_model_run(model, INPUTS, 2, &out, 1));
}

static faltung_stream *start(const faltung_model *model) {
    faltung_stream *stream;
    const int32_t axes[] = {2, FALTUNG_CONTROL};
    INVALID(faltung_stream_new(NULL, axes, 2, 16, &stream), "model is a null");
    INVALID(faltung_stream_new(model, NULL, 2, 16, &stream), "time_axes is a null");
    INVALID(faltung_stream_new(model, axes, 2, 16, NULL), "stream is a null");
    INVALID(faltung_stream_new(model, axes, 1, 16, &stream), "2 inputs");
    INVALID(faltung_stream_new(model, axes, 2, 0, &stream), "at least one sample");
    INVALID(faltung_stream_new(model, (int32_t[]){3, -1}, 2, 16, &stream), "no dimension 3");
    INVALID(faltung_stream_new(model, (int32_t[]){-2, -1}, 2, 16, &stream), "-2 is no time axis");
    INVALID(faltung_stream_new(model, (int32_t[]){-1, -1}, 2, 16, &stream), "no input has a time");
    FAILS(faltung_stream_new(model, (int32_t[]){1, -1}, 2, 16, &stream), FALTUNG_UNSUPPORTED,
          "train_amplifier.py");
    REQUIRE(stream == NULL);
    OK(faltung_stream_new(model, axes, 2, 16, &stream));
    return stream;
}

static void push(faltung_stream *stream) {
    faltung_stream_info info;
    INVALID(faltung_stream_describe(NULL, &info), "stream is a null");
    INVALID(faltung_stream_describe(stream, NULL), "info is a null");
    OK(faltung_stream_describe(stream, &info));
    REQUIRE(info.delay == 0 && info.receptive_field == 31 && info.outputs[0].capacity >= 16);

    // The mistakes come in mid-signal, and the second chunk is longer than the longest.
    float result[LENGTH];
    faltung_tensor in[] = {INPUTS[0], INPUTS[1]}, out = {result, 7, FALTUNG_FLOAT32, 0, {0}};
    in[0].shape[2] = 7;
    OK(faltung_stream_push(stream, in, 2, &out, 1));
    WITH_BAD_TENSORS(faltung_stream_push, stream);
    INVALID(faltung_stream_flush(NULL, &out, 1), "stream is a null");
    INVALID(faltung_stream_flush(stream, NULL, 1), "outputs is a null");
    INVALID(faltung_stream_reset(NULL), "stream is a null");
    in[0].data = signal + 7, in[0].capacity = in[0].shape[2] = out.capacity = LENGTH - 7;
    out.data = result + 7;
    OK(faltung_stream_push(stream, in, 2, &out, 1));
    REQUIRE(out.shape[2] == LENGTH - 7);
    for (int i = 0; i < LENGTH; i++) {
        REQUIRE(result[i] - whole[i] < 1e-5f && whole[i] - result[i] < 1e-5f);
    }
    OK(faltung_stream_flush(stream, &out, 1));
    REQUIRE(out.shape[2] == 0);
}

int main(int argc, char **argv) {
    REQUIRE(argc == 2 && *faltung_last_error() == 0);
    for (int i = 0; i < LENGTH; i++) signal[i] = (float)(i * 7 % 11) / 11 - 0.5f;
    INVALID(faltung_set_num_threads(0), "from 1");
    OK(faltung_set_num_threads(1));

    faltung_model *model = load(argv[1]);
    run(model);
    faltung_stream *stream = start(model);
    faltung_model_free(model);
    push(stream);
    faltung_stream_free(stream);
    faltung_stream_free(NULL);
    faltung_model_free(NULL);
    puts("all mistakes were caught");
    return 0;
}
