// Runs an exported GEMM at several batch sizes, directly and from a CUDA graph, and checks every result.
//
//   python export.py
//   g++ -std=c++17 -O2 -I. -I"$CUDA_HOME/include" serve.cpp model.c -lcuda -o serve && ./serve

#include <cuda.h>

#include <cstdio>
#include <cstring>
#include <random>
#include <stdexcept>
#include <vector>

#include "model.h"

namespace {

constexpr int64_t N = 256, K = 2048;  // as in export.py

void check(model_status status) {
    if (status != MODEL_STATUS_SUCCESS) throw std::runtime_error(model_last_error());
}

void check(CUresult result) {
    const char *name = nullptr;
    if (result == CUDA_SUCCESS) return;
    cuGetErrorName(result, &name);
    throw std::runtime_error(name ? name : "unknown CUDA error");
}

struct Buffer {
    CUdeviceptr address = 0;
    explicit Buffer(size_t bytes) {
        if (bytes) check(cuMemAlloc(&address, bytes));
    }
    Buffer(const Buffer &) = delete;
    ~Buffer() {
        if (address) cuMemFree(address);
    }
    void *get() const { return reinterpret_cast<void *>(address); }
};

// Small integers are exact in bfloat16, and so are the sums of their products in float32.
std::vector<float> upload_random(CUdeviceptr address, int64_t count) {
    static std::minstd_rand random;
    std::vector<float> values(count);
    std::vector<uint16_t> bfloat16(count);
    for (int64_t i = 0; i < count; i++) {
        uint32_t bits;
        values[i] = static_cast<int>(random() % 7) - 3;
        std::memcpy(&bits, &values[i], sizeof bits);
        bfloat16[i] = bits >> 16;
    }
    check(cuMemcpyHtoD(address, bfloat16.data(), 2 * count));
    return values;
}

// A starts `offset` bytes into its allocation. Returns how many elements were wrong.
int64_t run(const model_module *module, CUstream stream, const Buffer &B, const std::vector<float> &b, int64_t m,
            size_t offset = 0) {
    Buffer A(offset + 2 * m * K), C(4 * m * N);
    const std::vector<float> a = upload_random(A.address + offset, m * K);
    std::vector<float> expected(m * N), found(m * N);
    for (int64_t i = 0; i < m * N; i++) {
        const float *row = &a[i / N * K], *column = &b[i % N * K];
        float sum = 0;
        for (int64_t k = 0; k < K; k++) sum += row[k] * column[k];
        expected[i] = sum;
    }

    model_proj_args args = {};
    args.in_A = static_cast<char *>(A.get()) + offset;
    args.in_B = B.get();
    args.out_C = C.get();
    args.dim_m = m;

    model_call_info info;
    check(model_proj_query(module, &args, &info));
    if (info.unmet_condition) std::printf("slow: the fast schedule runs only where %s\n", info.unmet_condition);
    Buffer workspace(info.workspace_bytes);
    auto launch = [&] { check(model_proj_launch(module, &args, workspace.get(), info.workspace_bytes, stream)); };

    CUgraph graph;
    CUgraphExec replay;
    check(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    launch();
    check(cuStreamEndCapture(stream, &graph));
    check(cuGraphInstantiate(&replay, graph, 0));

    int64_t wrong = 0;
    for (bool from_graph : {false, true}) {
        check(cuMemsetD8Async(C.address, 0xFF, 4 * m * N, stream));  // NaNs
        from_graph ? check(cuGraphLaunch(replay, stream)) : launch();
        check(cuStreamSynchronize(stream));
        check(cuMemcpyDtoH(found.data(), C.address, 4 * m * N));
        for (int64_t i = 0; i < m * N; i++) wrong += found[i] != expected[i];
    }
    check(cuGraphExecDestroy(replay));
    check(cuGraphDestroy(graph));
    std::printf("m = %lld: %zu bytes of workspace, %lld wrong\n", static_cast<long long>(m), info.workspace_bytes,
                static_cast<long long>(wrong));
    return wrong;
}

}  // namespace

int main() try {
    CUdevice device;
    CUcontext context;
    CUstream stream;
    check(cuInit(0));
    check(cuDeviceGet(&device, 0));
    check(cuDevicePrimaryCtxRetain(&context, device));  // with the CUDA runtime, cudaSetDevice does all this
    check(cuCtxSetCurrent(context));
    check(cuStreamCreate(&stream, CU_STREAM_DEFAULT));

    model_module *module;
    check(model_load(&module));
    Buffer B(2 * N * K);
    const std::vector<float> b = upload_random(B.address, N * K);
    int64_t wrong = 0;
    for (int64_t m : {1, 16, 130}) wrong += run(module, stream, B, b, m);
    wrong += run(module, stream, B, b, 7, 2);  // TMA cannot address this A, so the plain schedule runs
    check(model_unload(module));
    return wrong != 0;
} catch (const std::exception &error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 2;
}
