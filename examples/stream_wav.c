// Streams a WAV file through a model with a knob, block by block, as a plug-in would.
//
//     python examples/train_amplifier.py
//     make c
//     export PKG_CONFIG_PATH=target/c/lib/pkgconfig LD_LIBRARY_PATH=target/c/lib
//     cc examples/stream_wav.c -o out/stream_wav $(pkg-config --cflags --libs faltung)
//     out/stream_wav out/amplifier.safetensors out/dry.wav out/wet.wav 0 1
//
// The model takes audio (1, 1, time) and a knob (1, 1), which goes from the first number to the
// second over the file. The file must be mono, with 16-bit samples.

#include <faltung.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCK = 64, FULL_SCALE = 32768 };

static void fail(const char *message) {
    fprintf(stderr, "stream_wav: %s\n", message);
    exit(1);
}

static void check(faltung_status status) {
    if (status != FALTUNG_OK) fail(faltung_last_error());
}

static uint32_t get(FILE *file, int bytes) {
    uint32_t value = 0;
    for (int i = 0; i < bytes; i++) {
        int byte = fgetc(file);
        if (byte == EOF) fail("the WAV file is cut short");
        value |= (uint32_t)byte << 8 * i;
    }
    return value;
}

static void put(FILE *file, uint32_t value, int bytes) {
    for (int i = 0; i < bytes; i++) fputc(value >> 8 * i & 255, file);
}

static int next_is(FILE *file, const char *name) {
    char found[4];
    if (fread(found, 4, 1, file) != 1) fail("the WAV file is cut short");
    return memcmp(found, name, 4) == 0;
}

// Goes to the contents of the next section of this name, and gives their size.
static uint32_t find_section(FILE *file, const char *name) {
    while (!next_is(file, name)) fseek(file, (get(file, 4) + 1L) & ~1L, SEEK_CUR);
    return get(file, 4);
}

// Goes to the first sample, and gives the number of samples.
static size_t read_header(FILE *file, uint32_t *rate) {
    if (!next_is(file, "RIFF") || !get(file, 4) || !next_is(file, "WAVE")) fail("no WAV file");
    long rest = find_section(file, "fmt ") - 16L;
    uint32_t format = get(file, 2), channels = get(file, 2);
    *rate = get(file, 4);
    fseek(file, 6, SEEK_CUR);
    if (format != 1 || channels != 1 || get(file, 2) != 16) fail("the file must be 16-bit mono");
    fseek(file, rest, SEEK_CUR);
    return find_section(file, "data") / 2;
}

static void write_header(FILE *file, uint32_t rate, uint32_t samples) {
    rewind(file);
    fputs("RIFF", file), put(file, 36 + 2 * samples, 4), fputs("WAVEfmt ", file), put(file, 16, 4);
    put(file, 1, 2), put(file, 1, 2), put(file, rate, 4), put(file, 2 * rate, 4);
    put(file, 2, 2), put(file, 16, 2), fputs("data", file), put(file, 2 * samples, 4);
}

static size_t write_samples(FILE *file, const faltung_tensor *audio) {
    for (size_t i = 0; i < audio->shape[2]; i++) {
        float sample = ((const float *)audio->data)[i] * FULL_SCALE;
        sample = sample > -FULL_SCALE ? sample : -FULL_SCALE;
        sample = sample < FULL_SCALE - 1 ? sample : FULL_SCALE - 1;
        put(file, (uint32_t)(int32_t)(sample + (sample < 0 ? -0.5f : 0.5f)), 2);
    }
    return audio->shape[2];
}

int main(int argc, char **argv) {
    if (argc != 6) fail("usage: stream_wav MODEL IN.wav OUT.wav FIRST_KNOB LAST_KNOB");
    const float first = strtof(argv[4], NULL), last = strtof(argv[5], NULL);

    // All that allocates comes first.
    faltung_model *model;
    faltung_stream *stream;
    faltung_stream_info info;
    const int32_t time_axes[] = {2, FALTUNG_CONTROL};
    check(faltung_set_num_threads(1));
    check(faltung_model_load(argv[1], &model));
    check(faltung_stream_new(model, time_axes, 2, BLOCK, &stream));
    faltung_model_free(model);
    check(faltung_stream_describe(stream, &info));
    faltung_tensor wet = info.outputs[0];
    if (wet.dtype != FALTUNG_FLOAT32 || wet.rank != 3 || info.time_axes[0] != 2) {
        fail("the model must give audio (1, 1, time)");
    }
    wet.data = malloc(wet.capacity * sizeof(float));

    uint32_t rate;
    FILE *source = fopen(argv[2], "rb");
    if (!source) fail("cannot open the WAV file");
    size_t length = read_header(source, &rate), written = 0;
    FILE *target = fopen(argv[3], "wb");
    if (!target) fail("cannot create the result");
    write_header(target, rate, 0);

    for (size_t start = 0; start < length; start += BLOCK) {
        size_t count = length - start < BLOCK ? length - start : BLOCK;
        float dry[BLOCK], knob = first + (last - first) * (float)start / (float)length;
        for (size_t i = 0; i < count; i++) dry[i] = (int16_t)get(source, 2) / (float)FULL_SCALE;

        // This is all that an audio thread would do.
        const faltung_tensor inputs[] = {
            {dry, BLOCK, FALTUNG_FLOAT32, 3, {1, 1, count}},
            {&knob, 1, FALTUNG_FLOAT32, 2, {1, 1}},
        };
        check(faltung_stream_push(stream, inputs, 2, &wet, 1));

        written += write_samples(target, &wet);
    }
    check(faltung_stream_flush(stream, &wet, 1));
    written += write_samples(target, &wet);

    write_header(target, rate, (uint32_t)written);
    if (ferror(target) || fclose(target)) fail("cannot write the result");
    printf("wrote %zu samples to %s, with a delay of %zu\n", written, argv[3], info.delay);
    fclose(source);
    free(wet.data);
    faltung_stream_free(stream);
    return 0;
}
