static __thread char last_message[1024];

const char *model_last_error(void) { return last_message; }

__attribute__((format(printf, 2, 3))) static model_status fail(model_status status, const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(last_message, sizeof last_message, format, values);
    va_end(values);
    return status;
}

static model_status checked(CUresult result, const char *function, const char *subject) {
    const char *name = NULL;
    if (!result) return MODEL_STATUS_SUCCESS;
    if (cuGetErrorName(result, &name) || !name) name = "an unknown error";
    return fail(MODEL_STATUS_DRIVER_ERROR, "%s: %s failed with %s (%d).", subject, function, name, (int)result);
}

#define TRY(call)                          \
    do {                                   \
        model_status failure = (call);     \
        if (failure) return failure;       \
    } while (0)
#define DRIVER(subject, function, ...) checked(function(__VA_ARGS__), #function, subject)
