/* The op `layer_post` of the convention plain, in float32: x_next = h_res @ x + h_post * y. */
enum { N = 4 };

void layer_post(long tokens, long width, const float *x, const float *y, const float *h_post,
                const float *h_res, float *restrict x_next) {
    for (long t = 0; t < tokens; t++)
        for (int i = 0; i < N; i++) {
            const float *mix = h_res + (t * N + i) * N;
            for (long c = 0; c < width; c++) {
                float sum = h_post[t * N + i] * y[t * width + c];
                for (int j = 0; j < N; j++) sum += mix[j] * x[(t * N + j) * width + c];
                x_next[(t * N + i) * width + c] = sum;
            }
        }
}
