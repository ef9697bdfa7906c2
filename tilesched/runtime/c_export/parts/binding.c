/* Checking a call's arguments, and choosing the variant to launch. */

#define LARGEST_ADDRESS (INT64_C(1) << 62)
#define LARGEST_STRIDE (INT64_C(1) << 40)
enum { ALIGNED_STRIDE = 32 }; /* elements, and so a multiple of every alignment that an instruction asks for */

/* A tensor in memory. That of a packed type is its array of bytes. */
typedef struct {
    int64_t address, shape[MOST_DIMENSIONS], strides[MOST_DIMENSIONS];
    bool is_empty;
    wide start, stop; /* the bytes that it spans, which are none if it is empty or NULL */
} View;

typedef struct {
    const Kernel *kernel;
    const Variant *variant; /* NULL if all outputs are empty */
    const char *unmet;
    int64_t values[MOST_VALUES];
    int64_t arena[MOST_NUMBERS];
    View views[MOST_ARGUMENTS];
} Call;

static wide magnitude(wide x) { return x < 0 ? -x : x; }

static model_status evaluate(const Call *call, Formulas formulas, int64_t *out) {
    bool overflow = false;
    formulas(call->values, out, &overflow);
    if (overflow)
        return fail(MODEL_STATUS_OVERFLOW, "%s: a size, stride or offset of this call exceeds 64 bits.", call->kernel->name);
    return MODEL_STATUS_SUCCESS;
}

/* The words of the first condition that does not hold, or NULL. */
static model_status first_unmet(const Call *call, const Conditions *conditions, const char **words) {
    int64_t holds[MOST_NUMBERS];
    TRY(evaluate(call, conditions->hold, holds));
    *words = NULL;
    for (int n = 0; n < conditions->count && !*words; n++)
        if (!holds[n]) *words = conditions->words[n];
    return MODEL_STATUS_SUCCESS;
}

static model_status bind_variables(Call *call, const Plan *plan, const char *args) {
    const Kernel *kernel = call->kernel;
    for (int n = 0; n < kernel->variable_count; n++) {
        const Variable *variable = &kernel->variables[n];
        int64_t value = 0;
        memcpy(&value, args + variable->field, variable->float_bytes ? (size_t)variable->float_bytes : sizeof value);
        if (!variable->float_bytes && (value < variable->least || value > variable->greatest))
            return fail(MODEL_STATUS_INVALID_ARGUMENT, "%s: %s is %lld, outside %lld to %lld.", kernel->name,
                        variable->name, (long long)value, (long long)variable->least, (long long)variable->greatest);
        call->values[n] = value;
    }
    const char *fault = NULL;
    TRY(first_unmet(call, &plan->requirements, &fault));
    if (fault) return fail(MODEL_STATUS_INVALID_ARGUMENT, "%s: with these arguments, %s.", kernel->name, fault);
    return MODEL_STATUS_SUCCESS;
}

static model_status shape_of(const Call *call, const Tensor *tensor, int64_t *shape) {
    TRY(evaluate(call, tensor->shape, shape));
    for (int d = 0; d < tensor->rank; d++)
        if (shape[d] < 0)
            return fail(MODEL_STATUS_INVALID_ARGUMENT, "%s: dimension %d of %s would be %lld with these arguments.",
                        call->kernel->name, d, tensor->name, (long long)shape[d]);
    return MODEL_STATUS_SUCCESS;
}

static model_status too_large(const Call *call, const Tensor *tensor) {
    return fail(MODEL_STATUS_OVERFLOW, "%s: %s has a stride over 2^40 elements, or spans over 2^62 bytes.",
                call->kernel->name, tensor->name);
}

/* Copies `given`, or else makes the strides of a contiguous tensor. */
static model_status strides_of(const Call *call, const Tensor *tensor, const int64_t *shape, const int64_t *given,
                               int64_t *strides) {
    bool overflow = false;
    for (int d = tensor->rank - 1; d >= 0; d--) {
        strides[d] = given ? given[d] : d == tensor->rank - 1 ? 1 : fit((wide)strides[d + 1] * shape[d + 1], &overflow);
        if (overflow || (shape[d] > 1 && magnitude(strides[d]) > LARGEST_STRIDE)) return too_large(call, tensor);
    }
    return MODEL_STATUS_SUCCESS;
}

/* Adds an address and strides to the values. A dimension of size 1 gets a stride that passes guards. */
static model_status locate(Call *call, const Tensor *tensor, int64_t address, const int64_t *shape,
                           const int64_t *strides) {
    wide reach = 0;
    for (int d = 0; d < tensor->rank; d++)
        if (shape[d] > 1 && shape[d] * magnitude(strides[d]) > reach) reach = shape[d] * magnitude(strides[d]);
    bool overflow = false;
    int64_t harmless = fit((reach / ALIGNED_STRIDE + 1) * ALIGNED_STRIDE, &overflow);
    call->values[tensor->slot] = address;
    for (int d = 0; d < tensor->rank; d++)
        call->values[tensor->slot + 1 + d] = shape[d] > 1 ? strides[d] : d == tensor->rank - 1 ? 1 : harmless;
    return overflow ? too_large(call, tensor) : MODEL_STATUS_SUCCESS;
}

/* `locate` for a packed type, whose shape and strides go from bytes to elements. The last stride stays in bytes. */
static model_status locate_packed(Call *call, const Tensor *tensor, View view) {
    int last = tensor->rank - 1;
    for (int d = 0; d < last; d++) {
        if (view.shape[d] <= 1) continue;
        if (view.strides[d] * 8 % tensor->bits)
            return fail(MODEL_STATUS_INVALID_ARGUMENT, "%s: the strides of %s must be multiples of 3 bytes.",
                        call->kernel->name, tensor->name);
        view.strides[d] = view.strides[d] * 8 / tensor->bits;
    }
    if (view.shape[last] <= 1) view.strides[last] = 1;
    view.shape[last] = (int64_t)((wide)view.shape[last] * 8 / tensor->bits);
    return locate(call, tensor, view.address, view.shape, view.strides);
}

static model_status bind_tensor(Call *call, const Argument *argument, const char *args, bool may_be_null, View *view) {
    const Tensor *tensor = &argument->tensor;
    const char *name = call->kernel->name;
    const int64_t *given;
    int size = (tensor->bits + 7) / 8;
    memcpy(&view->address, args + argument->data_field, sizeof view->address);
    memcpy(&given, args + argument->strides_field, sizeof given);
    TRY(shape_of(call, tensor, view->shape));
    if (tensor->bits < 8) {
        wide bits = (wide)view->shape[tensor->rank - 1] * tensor->bits;
        if (bits % 8)
            return fail(MODEL_STATUS_INVALID_ARGUMENT, "%s: %s is packed, so its rows must be whole bytes.", name,
                        tensor->name);
        view->shape[tensor->rank - 1] = (int64_t)(bits / 8);
    }
    TRY(strides_of(call, tensor, view->shape, given, view->strides));
    view->is_empty = false;
    view->start = view->address;
    view->stop = view->start + size;
    for (int d = 0; d < tensor->rank; d++) {
        wide span = (wide)(view->shape[d] - 1) * view->strides[d] * size;
        *(span < 0 ? &view->start : &view->stop) += span;
        view->is_empty |= view->shape[d] == 0;
    }
    if (!view->is_empty && view->stop - view->start > LARGEST_ADDRESS) return too_large(call, tensor);
    if (view->is_empty || !view->address) view->start = view->stop = 0;
    if (!view->address && !view->is_empty && argument->is_used && !may_be_null)
        return fail(MODEL_STATUS_INVALID_ARGUMENT, "%s: %s is NULL.", name, tensor->name);
    if (view->address < 0 || view->address > LARGEST_ADDRESS)
        return fail(MODEL_STATUS_INVALID_ARGUMENT, "%s: %s is not a device address.", name, tensor->name);
    if (view->address % size)
        return fail(MODEL_STATUS_INVALID_ARGUMENT, "%s: %s is not aligned to its elements of %d bytes.", name,
                    tensor->name, size);
    if (tensor->bits < 8) return locate_packed(call, tensor, *view);
    return locate(call, tensor, view->address, view->shape, view->strides);
}

/* Whether some stride is within the reach of the smaller ones. */
static bool overlaps_itself(const View *view, int rank) {
    for (int d = 0; d < rank; d++) {
        wide own = magnitude(view->strides[d]), reach = 1;
        for (int e = 0; e < rank; e++) {
            wide other = magnitude(view->strides[e]);
            if (e != d && other <= own) reach += other * (view->shape[e] - 1);
        }
        if (view->shape[d] > 1 && own < reach) return true;
    }
    return false;
}

static bool intersects(const View *view, wide start, wide stop) { return view->start < stop && start < view->stop; }

/* Whether two arguments are one array, which is not empty. */
static bool is_same(const Call *call, int m, int n) {
    const Tensor *s = &call->kernel->arguments[m].tensor, *t = &call->kernel->arguments[n].tensor;
    const View *a = &call->views[m], *b = &call->views[n];
    if (a->start == a->stop || a->address != b->address || s->rank != t->rank || strcmp(s->stored_as, t->stored_as))
        return false;
    for (int d = 0; d < s->rank; d++)
        if (a->shape[d] != b->shape[d] || (a->shape[d] > 1 && a->strides[d] != b->strides[d])) return false;
    return true;
}

/* Refuses outputs that overlap anything, except for being exactly an input. */
static model_status check_overlaps(const Call *call) {
    const Kernel *kernel = call->kernel;
    for (int n = kernel->input_count; n < kernel->argument_count; n++) {
        const Tensor *output = &kernel->arguments[n].tensor;
        const View *view = &call->views[n];
        if (!view->is_empty && overlaps_itself(view, output->rank))
            return fail(MODEL_STATUS_OVERLAP, "%s: the elements of the output %s overlap one another.", kernel->name,
                        output->name);
        for (int m = 0; m < n; m++)
            if (intersects(&call->views[m], view->start, view->stop) && !(m < kernel->input_count && is_same(call, m, n)))
                return fail(MODEL_STATUS_OVERLAP, "%s: the output %s overlaps %s in memory. Give it memory of its own.",
                            kernel->name, output->name, kernel->arguments[m].tensor.name);
    }
    return MODEL_STATUS_SUCCESS;
}

/* Refuses outputs that are also inputs, unless the variant was shown to be safe for that when it was built. */
static model_status check_in_place(const Call *call) {
    const Kernel *kernel = call->kernel;
    for (int n = kernel->input_count; n < kernel->argument_count; n++) {
        for (int m = 0; m < kernel->input_count; m++) {
            if (m == kernel->arguments[n].updates || !is_same(call, m, n)) continue;
            const char *why = "the kernel was not built to write it in place";
            for (int h = 0; h < call->variant->hazard_count; h++) {
                const Hazard *hazard = &call->variant->hazards[h];
                if (hazard->output == n && hazard->input == m) why = hazard->why;
            }
            if (why)
                return fail(MODEL_STATUS_OVERLAP, "%s: the output %s overlaps %s in memory, and %s. Give it memory of its own.",
                            kernel->name, kernel->arguments[n].tensor.name, kernel->arguments[m].tensor.name, why);
        }
    }
    return MODEL_STATUS_SUCCESS;
}

/* The log distance between the sizes that a variant was tuned for and the call's. */
static double distance_to(const Call *call, const Variant *variant) {
    double sum = variant->size_count ? 0 : HUGE_VAL;
    for (int n = 0; n < variant->size_count; n++) {
        int64_t actual = call->values[variant->sizes[n].slot];
        sum += fabs(log((double)(actual > 1 ? actual : 1) / (double)variant->sizes[n].size));
    }
    return sum;
}

/* Takes the nearest variant whose guards hold. They are tested with the workspaces at address 0. */
static model_status choose_variant(Call *call, const Plan *plan) {
    double distances[MOST_VARIANTS] = {0};
    const char *first = NULL, *unmet = "";
    for (int n = 0; n < plan->variant_count; n++) distances[n] = distance_to(call, &plan->variants[n]);
    for (int tried = 0; tried < plan->variant_count; tried++) {
        int nearest = 0;
        for (int n = 0; n < plan->variant_count; n++)
            if (distances[n] >= 0 && (distances[nearest] < 0 || distances[n] < distances[nearest])) nearest = n;
        distances[nearest] = -1;
        const Variant *variant = &plan->variants[nearest];
        for (int n = 0; n < variant->workspace_count; n++) {
            int64_t shape[MOST_DIMENSIONS], strides[MOST_DIMENSIONS];
            TRY(shape_of(call, &variant->workspaces[n], shape));
            TRY(strides_of(call, &variant->workspaces[n], shape, NULL, strides));
            TRY(locate(call, &variant->workspaces[n], 0, shape, strides));
        }
        TRY(first_unmet(call, &variant->guards, &unmet));
        if (!unmet) {
            call->variant = variant;
            call->unmet = variant->size_count ? NULL : first;
            return MODEL_STATUS_SUCCESS;
        }
        if (!first) first = unmet;
    }
    return fail(MODEL_STATUS_NOT_SUPPORTED, "%s runs only where %s.", call->kernel->name, unmet);
}

static model_status bind_call(Call *call, const model_module *module, int index, const void *args, bool is_query) {
    const Kernel *kernel = call->kernel = &kernels[index];
    call->variant = NULL;
    call->unmet = NULL;
    call->arena[0] = 0;
    if (!module || !args)
        return fail(MODEL_STATUS_INVALID_ARGUMENT, "%s: %s is NULL.", kernel->name, module ? "args" : "the module");
    const Plan *plan = module->plans[index];
    if (!plan) TRY(choose_plan(module, kernel, &plan)); /* fails, as it did on loading */
    TRY(bind_variables(call, plan, (const char *)args));
    bool has_output = false, has_empty = false;
    for (int n = 0; n < kernel->argument_count; n++) {
        TRY(bind_tensor(call, &kernel->arguments[n], (const char *)args, is_query, &call->views[n]));
        has_output |= n >= kernel->input_count && !call->views[n].is_empty;
        has_empty |= call->views[n].is_empty;
    }
    TRY(check_overlaps(call));
    if (!has_output) return MODEL_STATUS_SUCCESS;
    TRY(choose_variant(call, plan));
    TRY(check_in_place(call));
    if (has_empty) call->unmet = NULL;
    return evaluate(call, call->variant->arena, call->arena);
}
