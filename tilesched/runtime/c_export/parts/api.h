/* The kernels, loaded into one CUDA context. Any number of threads may launch from one module at once. */
typedef struct model_module model_module;

/* What CUstream and cudaStream_t point to. */
struct CUstream_st;

typedef enum model_status {
    MODEL_STATUS_SUCCESS = 0,
    MODEL_STATUS_INVALID_ARGUMENT = 1, /* a null or misaligned pointer, or sizes that the operator does not take */
    MODEL_STATUS_OVERLAP = 2,          /* an output overlaps itself or another tensor */
    MODEL_STATUS_BAD_WORKSPACE = 3,    /* the workspace is too small or misaligned, or overlaps a tensor */
    MODEL_STATUS_NOT_SUPPORTED = 4,    /* no schedule takes these sizes, strides and addresses */
    MODEL_STATUS_OVERFLOW = 5,         /* a size, stride or grid is too large for its type */
    MODEL_STATUS_NO_KERNEL = 6,        /* no exported target runs on this GPU */
    MODEL_STATUS_OLD_DRIVER = 7,       /* the kernel needs a newer driver */
    MODEL_STATUS_NO_CONTEXT = 8,       /* the thread has no current CUDA context */
    MODEL_STATUS_DRIVER_ERROR = 9,     /* a call of the driver failed */
    MODEL_STATUS_OUT_OF_MEMORY = 10    /* on the host, while loading */
} model_status;

/* What a query says of the launch that has the same arguments. */
typedef struct model_call_info {
    /* The workspace is device memory, aligned to 256 bytes, that no concurrent launch uses. If this is 0, it may be
       NULL. Fewer rows can need more of it, since the schedule depends on the sizes. */
    size_t workspace_bytes;
    /* NULL, unless the launch would take the slow plain schedule: then the condition that the fast one needs. */
    const char *unmet_condition;
} model_call_info;

/* Loads every kernel into the thread's current context. Call it once for each GPU, after cudaSetDevice or the like. */
model_status model_load(model_module **module);

/* The same, but skips the kernels that this GPU or driver cannot run. Their queries and launches then say why. */
model_status model_load_available(model_module **module);

/* Frees a module, before its context is destroyed. Its launches must have ended, and no CUDA graph may hold one. */
model_status model_unload(model_module *module);

/* The cause of this thread's last failure. The text lasts until its next one. */
const char *model_last_error(void);

/* Each kernel has a struct of arguments and two functions. Zero the struct, and then set its fields.

   in_*, out_*  Device pointers. An inout_* is updated in place. An empty tensor may be NULL.
   dim_*        Symbolic extents; scalar_* are the other variables.
   strides_*    NULL for a contiguous tensor, or a host array with a stride for each dimension, in elements. For a
                packed type of 4 or 6 bits, they are those of the array of its bytes.

   *_query      Does not call the driver. It takes a NULL tensor for an aligned one that overlaps nothing.
   *_launch     Enqueues on a stream of the module's context. It neither allocates nor waits, so it can be captured
                in a CUDA graph. After any failure but a driver error, nothing has been enqueued. */
