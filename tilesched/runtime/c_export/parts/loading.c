/* Choosing each kernel's target for a GPU, and loading its code. */

/* CU_FUNC_ATTRIBUTE_SHARED_MEMORY_MODE and its value for oversized memory, which older versions of cuda.h lack. */
enum { SHARED_MEMORY_MODE = 17, ALLOW_OVERSIZED = 3 };

typedef struct {
    CUfunction handle;
    int resident; /* the clusters that fit on the GPU at once, if the launch is persistent */
} Function;

/* It is constant once loaded, so launches need no lock. */
struct model_module {
    CUcontext context;
    int capability, sms, cuda;
    const Plan *plans[KERNEL_COUNT];
    CUmodule images[IMAGE_COUNT];
    Function functions[FUNCTION_COUNT];
};

/* The last row stands for all other capabilities. */
static const Gpu *gpu_of(int capability) {
    const Gpu *gpu = gpus;
    while (gpu->capability && gpu->capability != capability) gpu++;
    return gpu;
}

static bool cubin_loads(const Plan *plan, int capability) {
    if (plan->suffix == 'a') return capability == plan->capability;
    return capability / 10 == plan->capability / 10 && capability >= plan->capability;
}

static bool runs_on(const Plan *plan, int capability) {
    if (plan->has_sparsity_version && gpu_of(plan->capability)->sparsity_version != gpu_of(capability)->sparsity_version)
        return false;
    return cubin_loads(plan, capability) || (!plan->suffix && capability >= plan->capability);
}

/* Any cubin is preferred to PTX. A cubin needs a driver of its major release, and PTX of its minor one too. */
static model_status choose_plan(const model_module *module, const Kernel *kernel, const Plan **chosen) {
    int capability = module->capability, limit = gpu_of(capability)->shared_bytes, cuda = 0, shared_bytes = 0;
    for (int native = 1; native >= 0; native--) {
        for (const Plan *plan = kernel->plans; plan < kernel->plans + kernel->plan_count; plan++) {
            if (!runs_on(plan, capability) || cubin_loads(plan, capability) != (native == 1)) continue;
            int needed = native ? plan->cuda / 1000 * 1000 : plan->cuda;
            if (plan->shared_bytes > limit) {
                shared_bytes = plan->shared_bytes;
            } else if (needed <= module->cuda) {
                *chosen = plan;
                return MODEL_STATUS_SUCCESS;
            } else if (!cuda || needed < cuda) {
                cuda = needed;
            }
        }
    }
    if (cuda)
        return fail(MODEL_STATUS_OLD_DRIVER,
                    "%s needs a driver for CUDA %d.%d or later, and this one is for CUDA %d.%d. Update the NVIDIA driver.",
                    kernel->name, cuda / 1000, cuda % 1000 / 10, module->cuda / 1000, module->cuda % 1000 / 10);
    if (shared_bytes)
        return fail(MODEL_STATUS_NO_KERNEL,
                    "%s needs %d bytes of shared memory, and a block on this GPU, of compute capability %d.%d, has %d. "
                    "Export it again, adding this GPU to --target.",
                    kernel->name, shared_bytes, capability / 10, capability % 10, limit);
    return fail(MODEL_STATUS_NO_KERNEL,
                "%s was exported for %s, but not for this GPU, of compute capability %d.%d. "
                "Export it again, adding this GPU to --target.",
                kernel->name, kernel->targets, capability / 10, capability % 10);
}

static CUlaunchConfig configure(const Launch *launch, int blocks, CUstream stream, CUlaunchAttribute attributes[2]) {
    memset(attributes, 0, 2 * sizeof *attributes);
    attributes[0].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[0].value.programmaticStreamSerializationAllowed = launch->overlaps;
    attributes[1].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[1].value.clusterDim.x = (unsigned)launch->cluster;
    attributes[1].value.clusterDim.y = attributes[1].value.clusterDim.z = 1;
    CUlaunchConfig config = {(unsigned)blocks, 1, 1, (unsigned)launch->threads, 1, 1, (unsigned)launch->shared_bytes,
                             stream, attributes, launch->cluster > 1 ? 2u : 1u};
    return config;
}

static model_status load_function(model_module *module, const Launch *launch, bool native) {
    const char *symbol = launch->symbol;
    Function *function = &module->functions[launch->function];
    CUmodule image = module->images[launch->image];
    if (!image) TRY(DRIVER(symbol, cuModuleLoadData, &image, native ? launch->cubin : launch->ptx));
    module->images[launch->image] = image;
    TRY(DRIVER(symbol, cuModuleGetFunction, &function->handle, image, symbol));
    CUfunction handle = function->handle;
    if (launch->cluster > PORTABLE_CLUSTER)
        TRY(DRIVER(symbol, cuFuncSetAttribute, handle, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1));
    if (launch->shared_bytes > USUAL_SHARED_BYTES)
        TRY(DRIVER(symbol, cuFuncSetAttribute, handle, (CUfunction_attribute)SHARED_MEMORY_MODE, ALLOW_OVERSIZED));
    else
        TRY(DRIVER(symbol, cuFuncSetAttribute, handle, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                   launch->shared_bytes));
    if (!launch->is_persistent) return MODEL_STATUS_SUCCESS;
    int count = 0;
    if (launch->cluster > 1) {
        CUlaunchAttribute attributes[2];
        CUlaunchConfig config = configure(launch, launch->cluster, NULL, attributes);
        TRY(DRIVER(symbol, cuOccupancyMaxActiveClusters, &count, handle, &config));
    } else {
        TRY(DRIVER(symbol, cuOccupancyMaxActiveBlocksPerMultiprocessor, &count, handle, launch->threads,
                   (size_t)launch->shared_bytes));
        count *= module->sms;
    }
    function->resident = count > 1 ? count : 1;
    return MODEL_STATUS_SUCCESS;
}

static model_status load_kernels(model_module *module, bool all) {
    const char *subject = "model_load";
    CUdevice device = 0;
    int major = 0, minor = 0;
    TRY(DRIVER(subject, cuDriverGetVersion, &module->cuda));
    TRY(DRIVER(subject, cuCtxGetDevice, &device));
    TRY(DRIVER(subject, cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
    TRY(DRIVER(subject, cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device));
    TRY(DRIVER(subject, cuDeviceGetAttribute, &module->sms, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device));
    module->capability = 10 * major + minor;
    for (int k = 0; k < KERNEL_COUNT; k++) {
        model_status status = choose_plan(module, &kernels[k], &module->plans[k]);
        if (status && all) return status;
        const Plan *plan = module->plans[k];
        for (int v = 0; plan && v < plan->variant_count; v++)
            for (int n = 0; n < plan->variants[v].launch_count; n++)
                TRY(load_function(module, &plan->variants[v].launches[n], cubin_loads(plan, module->capability)));
    }
    return MODEL_STATUS_SUCCESS;
}

/* Returns the first failure. */
static CUresult unload_images(const model_module *module) {
    CUresult first = (CUresult)0;
    for (int n = 0; n < IMAGE_COUNT; n++) {
        CUresult result = module->images[n] ? cuModuleUnload(module->images[n]) : first;
        if (!first) first = result;
    }
    return first;
}

static model_status create(model_module **result, bool all) {
    if (!result) return fail(MODEL_STATUS_INVALID_ARGUMENT, "model_load needs a place for the module, not NULL.");
    *result = NULL;
    CUcontext context = NULL;
    CUresult found = cuCtxGetCurrent(&context);
    if (found != CUDA_ERROR_NOT_INITIALIZED) TRY(checked(found, "cuCtxGetCurrent", "model_load"));
    if (!context)
        return fail(MODEL_STATUS_NO_CONTEXT, "This thread has no CUDA context. Call cudaSetDevice or cuCtxSetCurrent first.");
    model_module *module = (model_module *)calloc(1, sizeof *module);
    if (!module) return fail(MODEL_STATUS_OUT_OF_MEMORY, "The host has no memory left for the module.");
    module->context = context;
    model_status status = load_kernels(module, all);
    if (status) {
        unload_images(module);
        free(module);
    } else {
        *result = module;
    }
    return status;
}

/* Makes the module's context current, until `leave`. */
static model_status enter(const model_module *module, const char *subject, bool *pushed) {
    CUcontext current = NULL;
    TRY(DRIVER(subject, cuCtxGetCurrent, &current));
    if (current != module->context) TRY(DRIVER(subject, cuCtxPushCurrent_v2, module->context));
    *pushed = current != module->context;
    return MODEL_STATUS_SUCCESS;
}

static void leave(bool pushed) {
    CUcontext popped;
    if (pushed) cuCtxPopCurrent_v2(&popped);
}

model_status model_load(model_module **module) { return create(module, true); }

model_status model_load_available(model_module **module) { return create(module, false); }

model_status model_unload(model_module *module) {
    if (!module) return MODEL_STATUS_SUCCESS;
    bool pushed = false;
    model_status status = enter(module, "model_unload", &pushed);
    if (!status) status = checked(unload_images(module), "cuModuleUnload", "model_unload");
    leave(pushed);
    free(module);
    return status;
}
