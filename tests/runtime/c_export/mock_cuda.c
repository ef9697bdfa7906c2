/* A libcuda that records calls, as one line of JSON each. A context, like its device, is a compute capability times 10.

   Compile it with `-include cuda.h`, or else with the export's own declarations. Tensor maps are laid out as in
   tests/support/recording_driver.py. */
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define OK ((CUresult)0)
#define INVALID_CONTEXT ((CUresult)201)
#define NOT_FOUND ((CUresult)500)
#define INJECTED ((CUresult)719)
#define ENTER if (!strcmp(failing, __func__) && !spared--) return INJECTED; if (!stack[depth]) return INVALID_CONTEXT

enum { SMS = 132 };
typedef struct {
    const char *image, *symbol;
    size_t size;
    const unsigned char *parameters; /* their sizes, up to a 0 */
} Known;
struct CUmod_st {
    const char *image;
    long context;
    struct CUfunc_st *functions;
};
struct CUfunc_st {
    const Known *known;
    long context;
    int attributes[32];
    struct CUfunc_st *next;
};

static Known known[512];
static char records[1 << 20], failing[64];
static int known_count, length, spared;
static __thread long stack[8];
static __thread int depth;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
int mock_version = 13990, mock_modules;

static void record(const char *format, ...) {
    va_list values;
    va_start(values, format);
    length += vsnprintf(records + length, sizeof records - length, format, values);
    va_end(values);
}

const char *mock_take(void) { records[length] = 0; length = 0; return records; }
void mock_fail(const char *function, int after) { strcpy(failing, function); spared = after; }
void mock_set_context(long context) { stack[depth] = context; }
long mock_context(void) { return stack[depth]; }
void mock_know(const char *image, size_t size, const char *symbol, const unsigned char *parameters) {
    known[known_count++] = (Known){image, symbol, size, parameters};
}

CUresult cuGetErrorName(CUresult error, const char **name) {
    *name = error == INJECTED ? "CUDA_ERROR_LAUNCH_FAILED" : "CUDA_ERROR_OTHER";
    return OK;
}
CUresult cuDriverGetVersion(int *version) { *version = mock_version; return OK; }
CUresult cuCtxGetCurrent(CUcontext *context) { *context = (CUcontext)stack[depth]; return OK; }
CUresult cuCtxPushCurrent_v2(CUcontext context) { stack[++depth] = (long)context; return OK; }
CUresult cuCtxPopCurrent_v2(CUcontext *context) { *context = (CUcontext)stack[depth--]; return OK; }
CUresult cuCtxGetDevice(CUdevice *device) { ENTER; *device = (CUdevice)stack[depth]; return OK; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) *value = SMS;
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = device / 10;
    if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) *value = device % 10;
    return OK;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    ENTER;
    *module = calloc(1, sizeof **module);
    **module = (struct CUmod_st){image, stack[depth], NULL};
    mock_modules++;
    return OK;
}

CUresult cuModuleUnload(CUmodule module) {
    if (module->context != stack[depth]) return INVALID_CONTEXT;
    for (CUfunction next; module->functions; module->functions = next) next = module->functions->next, free(module->functions);
    free(module);
    mock_modules--;
    return OK;
}

/* The image must be a known one, byte for byte. If none are known, as in a program of its own, any will do. */
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *symbol) {
    ENTER;
    static const Known any = {"", "", 0, (const unsigned char *)""};
    const Known *found = known_count ? NULL : &any;
    for (const Known *k = known; !found && k < known + known_count; k++) {
        size_t same = 0;
        while (same < k->size && k->image[same] == module->image[same]) same++;
        if (same == k->size && !strcmp(k->symbol, symbol)) found = k;
    }
    if (!found) return NOT_FOUND;
    *function = calloc(1, sizeof **function);
    **function = (struct CUfunc_st){found, module->context, {0}, module->functions};
    module->functions = *function;
    return OK;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    ENTER;
    function->attributes[attribute] = value;
    return OK;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *count, CUfunction function, int threads, size_t bytes) {
    ENTER;
    *count = 1 + (threads / 32 + bytes) % 3;
    return OK;
}

CUresult cuOccupancyMaxActiveClusters(int *count, CUfunction function, const CUlaunchConfig *config) {
    ENTER;
    *count = SMS / config->attrs[1].value.clusterDim.x;
    return OK;
}

typedef struct __attribute__((packed)) {
    uint64_t address, extents[5], strides[4];
    uint16_t box[5];
    uint8_t steps[5], rank, type, interleave, swizzle, promotion, fill, is_im2col;
    int16_t lower[3], upper[3];
    uint8_t unused[14];
} Map;

CUresult cuTensorMapEncodeTiled(CUtensorMap *out, CUtensorMapDataType type, uint32_t rank, void *address,
                                const uint64_t *extents, const uint64_t *strides, const uint32_t *box,
                                const uint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    ENTER;
    if ((uintptr_t)out % 64) abort();
    Map map = {(uintptr_t)address, {0}, {0}, {0}, {0}, rank, type, interleave, swizzle, promotion, fill};
    for (uint32_t d = 0; d < rank; d++) {
        map.extents[d] = extents[d], map.box[d] = box[d], map.steps[d] = steps[d];
        if (d) map.strides[d - 1] = strides[d - 1];
    }
    memcpy(out, &map, sizeof *out);
    ((uint8_t *)out)[85 / 8] |= 1 << 85 % 8; /* as Blackwell's driver may */
    return OK;
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap *out, CUtensorMapDataType type, uint32_t rank, void *address,
                                 const uint64_t *extents, const uint64_t *strides, const int *lower, const int *upper,
                                 uint32_t channels, uint32_t pixels, const uint32_t *steps,
                                 CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                 CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    uint32_t box[5] = {channels, pixels};
    CUresult result = cuTensorMapEncodeTiled(out, type, rank, address, extents, strides, box, steps, interleave, swizzle,
                                             promotion, fill);
    Map *map = (Map *)out;
    map->is_im2col = 1;
    for (uint32_t d = 0; d < rank - 2; d++) map->lower[d] = lower[d], map->upper[d] = upper[d];
    return result;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **parameters, void **extra) {
    ENTER;
    if (function->context != stack[depth]) return INVALID_CONTEXT;
    pthread_mutex_lock(&lock);
    record("{\"code\": %d, \"grid\": [%u, %u, %u], \"block\": [%u, %u, %u], \"shared\": %u, \"stream\": %lu, \"set\": [",
           known_count ? (int)(function->known - known) : -1, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX,
           c->blockDimY, c->blockDimZ, c->sharedMemBytes, (unsigned long)c->hStream);
    for (int n = 0, count = 0; n < 32; n++)
        if (function->attributes[n]) record("%s[%d, %d]", count++ ? ", " : "", n, function->attributes[n]);
    record("], \"attributes\": [");
    for (const CUlaunchAttribute *a = c->attrs; a < c->attrs + c->numAttrs; a++)
        record("%s[%d, %u, %u, %u]", a > c->attrs ? ", " : "", (int)a->id, a->value.clusterDim.x, a->value.clusterDim.y,
               a->value.clusterDim.z);
    record("], \"parameters\": [");
    for (int n = 0; function->known->parameters[n]; n++) {
        record(n ? ", \"" : "\"");
        for (int byte = 0; byte < function->known->parameters[n]; byte++) record("%02x", ((uint8_t *)parameters[n])[byte]);
        record("\"");
    }
    record("]}\n");
    pthread_mutex_unlock(&lock);
    return OK;
}

#ifdef CUDA_VERSION /* What the example calls besides. Its device is an H100, with the host's memory. */
CUresult cuInit(unsigned flags) { return OK; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { *device = 90; return OK; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { *context = (CUcontext)(long)device; return OK; }
CUresult cuCtxSetCurrent(CUcontext context) { stack[depth] = (long)context; return OK; }
CUresult cuMemAlloc(CUdeviceptr *address, size_t size) { return posix_memalign((void **)address, 256, size); }
CUresult cuMemFree(CUdeviceptr address) { free((void *)address); return OK; }
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) { memcpy((void *)to, from, size); return OK; }
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) { memcpy(to, (void *)from, size); return OK; }
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t size, CUstream stream) {
    memset((void *)to, byte, size);
    return OK;
}
CUresult cuStreamCreate(CUstream *stream, unsigned flags) { *stream = (CUstream)5; return OK; }
CUresult cuStreamSynchronize(CUstream stream) { fputs(mock_take(), stderr); return OK; }
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) { return OK; }
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) { return OK; }
CUresult cuGraphInstantiate(CUgraphExec *replay, CUgraph graph, unsigned long long flags) { return OK; }
CUresult cuGraphLaunch(CUgraphExec replay, CUstream stream) { return OK; }
CUresult cuGraphExecDestroy(CUgraphExec replay) { return OK; }
CUresult cuGraphDestroy(CUgraph graph) { return OK; }
#endif
