// A CUDA program that marks its phases for `gpuenergy run`. Each loaded phase lasts a second.
#include <chrono>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void mark(const char *s) { const char *p = getenv("GPUENERGY_MARKS"); FILE *f = p ? fopen(p, "a") : 0; if (f) { fprintf(f, "%s\n", s); fclose(f); } }

static const size_t COUNT = 64 << 20;

__global__ void multiply(float *values, int rounds) {
    size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
    float value = values[i] + (i % 1021) * 1e-4f;
    for (int round = 0; round < rounds; round++) value = value * value - 1.9f;
    values[i] = fminf(fabsf(value), 1.0f);
}

static void check(cudaError_t status) {
    if (status != cudaSuccess) {
        fprintf(stderr, "%s\n", cudaGetErrorString(status));
        exit(1);
    }
}

static void load(const char *name, float *values, int rounds) {
    mark(name);
    auto end = std::chrono::steady_clock::now() + std::chrono::seconds(1);
    while (std::chrono::steady_clock::now() < end) {
        multiply<<<COUNT / 256, 256>>>(values, rounds);
        check(cudaGetLastError());
        check(cudaDeviceSynchronize());
    }
}

int main() {
    float *values;
    mark("start-up");
    check(cudaMalloc(&values, COUNT * sizeof(float)));
    check(cudaMemset(values, 0, COUNT * sizeof(float)));
    load("memory", values, 1);
    mark("pause");
    usleep(1000000);
    load("arithmetic", values, 1000);
    mark("exit");
    puts("2 s of kernels are done");
}
