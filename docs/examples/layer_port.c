/* The op `layer` of the convention deepseek_v4, in float32, on raw test vectors.
 *
 *   mhc-np vectors vectors --convention deepseek_v4 --op layer --format raw
 *   cc -O2 docs/examples/layer_port.c -o layer_port -lm
 *   ./layer_port vectors/layer/?*
 *   mhc-np verify vectors
 *
 * Build with -DITERATIONS=19 to see a fault named. The files are little-endian, as most CPUs are.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#ifndef ITERATIONS
#define ITERATIONS 20
#endif
#define EPS 1e-6f
#define NORM_EPS 1e-6f
#define MAX_N 16

static void fail(const char *folder, const char *name) {
    fprintf(stderr, "cannot use %s/%s\n", folder, name);
    exit(1);
}

static FILE *open_in(const char *folder, const char *name, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, mode);
    if (!file) fail(folder, name);
    return file;
}

static float *load(const char *folder, const char *name, size_t count) {
    FILE *file = open_in(folder, name, "rb");
    float *values = calloc(count + 1, sizeof *values);
    if (!values || fread(values, sizeof *values, count, file) != count) fail(folder, name);
    fclose(file);
    return values;
}

static void save(const char *folder, const char *name, const float *values, size_t count) {
    FILE *file = open_in(folder, name, "wb");
    if (fwrite(values, sizeof *values, count, file) != count || fclose(file)) fail(folder, name);
}

static float sigmoid(float z) { return 1 / (1 + expf(-z)); }

/* Lines start `across` apart, and their entries lie `along` apart. */
static void normalise(float *p, size_t n, size_t across, size_t along, float eps) {
    for (size_t i = 0; i < n; i++) {
        float sum = 0;
        for (size_t j = 0; j < n; j++) sum += p[i * across + j * along];
        for (size_t j = 0; j < n; j++) p[i * across + j * along] /= sum + eps;
    }
}

static void sinkhorn(float *p, size_t n) {
    for (size_t i = 0; i < n; i++) {
        float top = p[i * n];
        for (size_t j = 1; j < n; j++) top = fmaxf(top, p[i * n + j]);
        for (size_t j = 0; j < n; j++) p[i * n + j] = expf(p[i * n + j] - top);
    }
    normalise(p, n, n, 1, 0);
    for (size_t k = 0; k < n * n; k++) p[k] += EPS;
    for (int iteration = 0; iteration < ITERATIONS; iteration++) {
        if (iteration > 0) normalise(p, n, n, 1, EPS);
        normalise(p, n, 1, n, EPS);
    }
}

static void token(float *u, float *x_next, const float *x, const float *y, const float *weight,
                  const float *bias, const float *scale, size_t n, size_t width) {
    size_t length = n * width;
    float squares = 0, z[MAX_N * (MAX_N + 2)], *res = z + 2 * n;
    for (size_t c = 0; c < length; c++) squares += x[c] * x[c];
    float r = sqrtf(squares / length + NORM_EPS);
    for (size_t k = 0; k < n * (n + 2); k++) {
        float dot = 0;
        for (size_t c = 0; c < length; c++) dot += weight[k * length + c] * x[c];
        z[k] = scale[k < 2 * n ? k / n : 2] * dot / r + bias[k];
    }
    sinkhorn(res, n);

    for (size_t c = 0; c < width; c++) {
        u[c] = 0;
        for (size_t i = 0; i < n; i++) {
            u[c] += (sigmoid(z[i]) + EPS) * x[i * width + c];
            float mixed = 0; /* this convention applies the transpose of h_res */
            for (size_t j = 0; j < n; j++) mixed += res[j * n + i] * x[j * width + c];
            x_next[i * width + c] = mixed + 2 * sigmoid(z[n + i]) * y[c];
        }
    }
}

int main(int argc, char **argv) {
    for (int arg = 1; arg < argc; arg++) {
        const char *folder = argv[arg];
        size_t tokens, n, width;
        FILE *sizes = open_in(folder, "sizes.txt", "r");
        if (fscanf(sizes, "%zu %zu %zu", &tokens, &n, &width) != 3 || n > MAX_N)
            fail(folder, "sizes.txt");
        fclose(sizes);

        size_t m = n * (n + 2), length = n * width;
        float *x = load(folder, "x.bin", tokens * length), *y = load(folder, "y.bin", tokens * width);
        float *weight = load(folder, "weight.bin", m * length);
        float *bias = load(folder, "bias.bin", m), *scale = load(folder, "scale.bin", 3);
        float *u = calloc(tokens * (width + length) + 1, sizeof *u);
        if (!u) fail(folder, "u.bin");
        float *x_next = u + tokens * width;
        for (size_t t = 0; t < tokens; t++)
            token(u + t * width, x_next + t * length, x + t * length, y + t * width, weight, bias,
                  scale, n, width);
        save(folder, "u.bin", u, tokens * width);
        save(folder, "x_next.bin", x_next, tokens * length);
        free(x), free(y), free(weight), free(bias), free(scale), free(u);
    }
    return 0;
}
