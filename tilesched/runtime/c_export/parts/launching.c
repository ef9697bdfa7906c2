/* Packing a launch's parameters, and enqueueing it. */

enum { WORKSPACE_ALIGNMENT = 256 }; /* as cudaMalloc and cuMemAlloc give */

/* On Blackwell and Rubin, bit 85 of a tensor map lets TMA touch 128 KiB from the tensor's address. The driver also sets
   it for some smaller tensors, and TMA then faults on unmapped pages. NVIDIA's remedy is to clear it ("Known Issues" in
   the release notes of driver 595.71.05). */
enum { WINDOW_BIT = 85, WINDOW_BYTES = 128 * 1024, FIRST_WINDOW_MAJOR = 10, LAST_WINDOW_MAJOR = 12 };

/* `numbers` are the extents, and then the strides in bytes of all dimensions but the first. */
static model_status encode(const model_module *module, const Call *call, const TensorMap *recipe, const int64_t *numbers,
                           CUtensorMap *map) {
    uint64_t extents[5] = {0}, strides[5] = {0};
    uint32_t rank = (uint32_t)recipe->rank;
    void *address = (void *)(uintptr_t)call->values[recipe->slot];
    memcpy(extents, numbers, rank * sizeof *numbers);
    memcpy(strides, numbers + rank, (rank - 1) * sizeof *numbers);
    if (recipe->is_im2col)
        TRY(DRIVER(call->kernel->name, cuTensorMapEncodeIm2col, map, recipe->type, rank, address, extents, strides,
                   recipe->lower, recipe->upper, recipe->box[0], recipe->box[1], recipe->steps,
                   CU_TENSOR_MAP_INTERLEAVE_NONE, recipe->swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
    else
        TRY(DRIVER(call->kernel->name, cuTensorMapEncodeTiled, map, recipe->type, rank, address, extents, strides,
                   recipe->box, recipe->steps, CU_TENSOR_MAP_INTERLEAVE_NONE, recipe->swizzle,
                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
    int major = module->capability / 10;
    wide bytes = (wide)extents[0] * recipe->element_bytes;
    if (recipe->padded_bits) bytes -= (wide)extents[0] * (8 - recipe->padded_bits) / 8;
    for (uint32_t d = 1; d < rank; d++) bytes += ((wide)extents[d] - 1) * strides[d - 1];
    if (major >= FIRST_WINDOW_MAJOR && major <= LAST_WINDOW_MAJOR && bytes < WINDOW_BYTES)
        map->opaque[WINDOW_BIT / 64] &= ~(UINT64_C(1) << WINDOW_BIT % 64);
    return MODEL_STATUS_SUCCESS;
}

/* A dry run only checks that the grid and the parameters fit their types. */
static model_status enqueue(const model_module *module, const Call *call, const Launch *launch, CUstream stream,
                            bool is_dry_run) {
    const Function *function = &module->functions[launch->function];
    const char *name = call->kernel->name;
    int64_t numbers[MOST_NUMBERS];
    TRY(evaluate(call, launch->numbers, numbers));
    int64_t clusters = launch->is_persistent && numbers[0] > function->resident ? function->resident : numbers[0];
    if (!clusters) return MODEL_STATUS_SUCCESS;
    if (clusters < 0 || clusters > INT32_MAX / launch->cluster)
        return fail(MODEL_STATUS_OVERFLOW, "%s: a grid cannot have %lld clusters of %d blocks.", name,
                    (long long)clusters, launch->cluster);
    int32_t blocks = (int32_t)clusters * launch->cluster;
    CUtensorMap maps[MOST_TENSOR_MAPS], *map = maps;
    void *pointers[MOST_PARAMETERS];
    int64_t *next = numbers + 1;
    for (int n = 0; n < launch->parameter_count; n++) {
        const Parameter *parameter = &launch->parameters[n];
        if (parameter->kind == BLOCKS) {
            pointers[n] = &blocks;
        } else if (parameter->kind == TENSOR_MAP) {
            if (!is_dry_run) TRY(encode(module, call, parameter->map, next, map));
            pointers[n] = map++;
            next += 2 * parameter->map->rank - 1;
        } else if (parameter->kind == INT32 && (*next < INT32_MIN || *next > INT32_MAX)) {
            return fail(MODEL_STATUS_OVERFLOW, "%s: parameter %d of %s would be %lld, which exceeds 32 bits.", name, n,
                        launch->symbol, (long long)*next);
        } else {
            pointers[n] = next++; /* a 32-bit value is the first half */
        }
    }
    if (is_dry_run) return MODEL_STATUS_SUCCESS;
    CUlaunchAttribute attributes[2];
    CUlaunchConfig config = configure(launch, blocks, stream, attributes);
    return DRIVER(name, cuLaunchKernelEx, &config, function->handle, pointers, NULL);
}

static model_status enqueue_all(const model_module *module, const Call *call, CUstream stream, bool is_dry_run) {
    for (int n = 0; n < call->variant->launch_count; n++)
        TRY(enqueue(module, call, &call->variant->launches[n], stream, is_dry_run));
    return MODEL_STATUS_SUCCESS;
}

static model_status place_workspaces(Call *call, void *workspace, size_t bytes) {
    const Kernel *kernel = call->kernel;
    int64_t start = (int64_t)(uintptr_t)workspace, needed = call->arena[0];
    if (!needed) return MODEL_STATUS_SUCCESS;
    if (!workspace || bytes < (size_t)needed)
        return fail(MODEL_STATUS_BAD_WORKSPACE, "%s needs a workspace of %lld bytes for this call, and got %zu.",
                    kernel->name, (long long)needed, workspace ? bytes : 0);
    if (start < 0 || start > LARGEST_ADDRESS - needed || start % WORKSPACE_ALIGNMENT)
        return fail(MODEL_STATUS_BAD_WORKSPACE, "%s: the workspace must be a device address aligned to %d bytes.",
                    kernel->name, (int)WORKSPACE_ALIGNMENT);
    for (int n = 0; n < kernel->argument_count; n++)
        if (intersects(&call->views[n], start, start + needed))
            return fail(MODEL_STATUS_BAD_WORKSPACE, "%s: the workspace overlaps %s in memory.", kernel->name,
                        kernel->arguments[n].tensor.name);
    for (int n = 0; n < call->variant->workspace_count; n++)
        call->values[call->variant->workspaces[n].slot] = start + call->arena[1 + n];
    return MODEL_STATUS_SUCCESS;
}

static model_status query_kernel(const model_module *module, int index, const void *args, model_call_info *info) {
    Call call;
    if (!info) return fail(MODEL_STATUS_INVALID_ARGUMENT, "%s: info is NULL.", kernels[index].name);
    TRY(bind_call(&call, module, index, args, true));
    info->workspace_bytes = (size_t)call.arena[0];
    info->unmet_condition = call.unmet;
    return MODEL_STATUS_SUCCESS;
}

static model_status launch_kernel(const model_module *module, int index, const void *args, void *workspace,
                                  size_t workspace_bytes, CUstream stream) {
    Call call;
    bool pushed = false;
    TRY(bind_call(&call, module, index, args, false));
    if (!call.variant) return MODEL_STATUS_SUCCESS;
    TRY(place_workspaces(&call, workspace, workspace_bytes));
    if (call.variant->launch_count > 1) TRY(enqueue_all(module, &call, stream, true));
    TRY(enter(module, call.kernel->name, &pushed));
    model_status status = enqueue_all(module, &call, stream, false);
    leave(pushed);
    return status;
}
