#if !defined(__SIZEOF_INT128__) || __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "This needs GCC or Clang, and a 64-bit little-endian host."
#endif

/* Formulas compute in 128 bits. `fit` narrows their results, and any operand that could overflow even those. */
__extension__ typedef __int128 wide;

static inline int64_t fit(wide x, bool *overflow) {
    if (x >= INT64_MIN && x <= INT64_MAX) return (int64_t)x;
    *overflow = true;
    return 0;
}

/* These round down, and a divisor of 0 gives 0. */
__attribute__((unused)) static inline wide floordiv(wide a, wide b) {
    return b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0;
}

__attribute__((unused)) static inline wide floormod(wide a, wide b) {
    return b ? a - floordiv(a, b) * b : 0;
}

/* Computes `out` from a call's values: the variables (a float as its bits), then each tensor's address and strides. */
typedef void (*Formulas)(const int64_t *v, int64_t *out, bool *overflow);

typedef struct {
    int count;
    Formulas hold;
    const char *const *words;
} Conditions;

typedef struct {
    const char *name;
    size_t field; /* its offset in the struct of arguments */
    int float_bytes;
    int64_t least, greatest;
} Variable;

typedef struct {
    const char *name;
    const char *stored_as; /* its dtype, or uint8 if that is packed */
    int bits, rank;
    int slot; /* of its address among the call's values; its strides follow */
    Formulas shape;
} Tensor;

typedef struct {
    Tensor tensor;
    size_t data_field, strides_field;
    bool is_used; /* otherwise it may be NULL */
    int updates;  /* the input whose memory this output lives in, or -1 */
} Argument;

/* Dimensions start with the contiguous one. */
typedef struct {
    int slot, rank, element_bytes, padded_bits;
    CUtensorMapDataType type;
    CUtensorMapSwizzle swizzle;
    bool is_im2col;
    uint32_t box[5], steps[5];
    int lower[3], upper[3];
} TensorMap;

/* FLOAT is the bits of either width. BLOCKS is the size of the grid. */
typedef enum { INT32, INT64, FLOAT, BLOCKS, TENSOR_MAP } ParameterKind;

typedef struct {
    ParameterKind kind;
    const TensorMap *map;
} Parameter;

typedef struct {
    const char *symbol;
    const void *cubin, *ptx;
    int image, function; /* its places in the module */
    int threads, cluster, shared_bytes;
    bool is_persistent, overlaps;
    int parameter_count;
    const Parameter *parameters;
    Formulas numbers; /* the clusters of work, then each scalar's value and each tensor map's extents and strides */
} Launch;

typedef struct {
    int slot;
    int64_t size;
} TunedSize;

typedef struct {
    int output, input;
    const char *why; /* they cannot be one array; NULL if they can */
} Hazard;

typedef struct {
    Conditions guards;
    int size_count;
    const TunedSize *sizes;
    int hazard_count;
    const Hazard *hazards;
    int workspace_count;
    const Tensor *workspaces;
    Formulas arena; /* the size of all workspaces, then the offset of each */
    int launch_count;
    const Launch *launches;
} Variant;

/* A capability is ten times the major one, plus the minor. A release of CUDA is as from cuDriverGetVersion. */
typedef struct {
    int capability;
    char suffix;
    bool has_sparsity_version;
    int shared_bytes, cuda;
    Conditions requirements;
    int variant_count;
    const Variant *variants;
} Plan;

typedef struct {
    const char *name, *targets;
    int variable_count;
    const Variable *variables;
    int input_count, argument_count;
    const Argument *arguments;
    int plan_count;
    const Plan *plans; /* the preferred target first */
} Kernel;

typedef struct {
    int capability, shared_bytes, sparsity_version;
} Gpu;
