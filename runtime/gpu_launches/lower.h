#ifndef RUNTIME_GPU_LAUNCHES_LOWER_H
#define RUNTIME_GPU_LAUNCHES_LOWER_H

/* What the files of this folder share. */

#include "runtime/gpu_launches/gpu.h"

typedef struct KeyMemo KeyMemo;
typedef struct SequenceTables SequenceTables;

typedef struct {
    Memory *memory;
    Queue *queue;
    Notes *notes;
    KeyMemo *key_memo;
    SequenceTables *sequence_tables;
    uint64_t checked_positions; /* the serial of the buffer whose positions were last found below... */
    int64_t checked_limit;      /* ...this */
} Gpu;

/* An operator and its kernel. Tables of these end with a zeroed entry. */
typedef struct {
    const char *domain, *op_type;
    Kernel kernel;
} KernelEntry;

extern const KernelEntry attention_kernels[], gather_kernels[], norm_kernels[], product_kernels[], linear_kernels[],
    convolution_kernels[], embedding_kernels[], index_kernels[], line_kernels[], move_kernels[], einsum_kernels[],
    grid_kernels[], statistic_kernels[], crossed_kernels[], expert_kernels[], quantize_kernels[];
/* For every operator whose entry has `taps`. */
extern const Kernel taps_kernel;

/* False for a type that no kernel computes with. */
bool element_type_of(DType dtype, ElementType *type);
/* The type must be one that they do. */
ElementType element_type(DType dtype);
/* float32, float16 or bfloat16. */
bool is_gpu_float(DType dtype);
/* An `accepts`: every input is of the first one's type, which is such a float. */
bool has_one_float_type(const Call *call);
/* The same, but each may be of another. */
bool has_only_floats(const Call *call);
/* The attribute "axis" of the first input, counted from the front. */
int call_axis(const Call *call, int fallback);
/* The inputs as the operator's `infer` saw them. */
const Type *const *call_types(const Call *call);
/* For reading the node's parameters by the operator's own code. */
Infer call_infer(const Call *call);
/* An `accepts`: the first input is of a type that kernels compute with. */
bool has_element_type(const Call *call);
/* A dense view around its axes [first, end). */
Lines lines_of(const View *view, int first, int end);

/* The first element on the device, after an upload if that takes one. `view` may be NULL, which gives NULL. */
Status gpu_address(Gpu *gpu, const View *view, const void **address, Error *err);
/* Of a view that was allocated on the device. */
void *device_data(const View *view);
bool is_vector_aligned(const void *address);
/* A dense view on the device, for this step. */
Status gpu_temporary(Gpu *gpu, DType dtype, int rank, const int64_t *dims, View *view, Error *err);
/* A temporary copy, which may be the view itself; gpu_dense makes none of a view that is dense already. */
Status gpu_clone(Gpu *gpu, const View *view, DType dtype, View *clone, Error *err);
Status gpu_dense(Gpu *gpu, const View *view, View *dense, Error *err);
/* Where the device will find a copy of these bytes, for this step. */
Status gpu_send(Gpu *gpu, const void *data, size_t bytes, const void **address, Error *err);
/* A dense view of host data that lasts for this step. */
View gpu_host_view(const Call *call, DType dtype, int rank, const int64_t *dims, void *data);
/* True if the buffer extends to this many rows of `stride` elements, the last `width` wide. Takes NULL. */
bool has_room(const View *view, int64_t rows, int64_t stride, int64_t width);
/* The bucket of `rows` if every dense view among them has room for it, and otherwise `rows`. */
int64_t roomy_rows(int64_t rows, int count, const View *const *views);
#define VIEWS(...)                                                                                                     \
    (int)(sizeof((const View *[]){__VA_ARGS__}) / sizeof(View *)), (const View *[])                                    \
    {                                                                                                                  \
        __VA_ARGS__                                                                                                    \
    }

/* Elementwise steps whose sources are a list of inputs. */
typedef struct {
    int step_count;
    MapStep steps[MAP_MAX_STEPS];
} MapSteps;

/* One step over the first `arity` inputs. */
MapSteps single_map_step(MapOperation operation, int arity, float parameter);
extern const OpDef op_chain; /* its payload is its MapSteps */
/* False for a node that is no such thing. Its sources are the node's inputs. */
bool map_steps_of_node(const Node *node, MapSteps *map);
extern const Kernel elementwise_kernel;

/* The inputs, of which some may be NULL, are broadcast to the output. All may have any strides. */
Status gpu_map(Gpu *gpu, const MapSteps *map, int count, const View *const *inputs, const View *output, Error *err);
Status gpu_apply(Gpu *gpu, MapOperation operation, int count, const View *const *inputs, const View *output,
                 Error *err);
Status gpu_copy(void *state, const View *source, const View *target, Error *err);
/* As Backend describes them. */
Status gpu_sample(void *state, const View *logits, const TokenRule *rules, const View *chosen, Error *err);
Status gpu_take_rows(void *state, const View *source, const int32_t *rows, const View *target, Error *err);
/* The same for `rows` that are on the device. */
Status gpu_gather_rows(Gpu *gpu, const View *source, const int32_t *rows, const View *target, Error *err);
Status gpu_clear(const Call *call, const View *target);

typedef struct {
    Combination combination;
    MapOperation term, finish; /* as in ReduceArgs */
    bool averages;
    const View *centres; /* dense float32 like the output, or NULL */
} Reduction;

/* NULL for a node that is none. */
const Reduction *find_reduction(const Node *node);
extern const Kernel reduce_kernel;
/* Over the axes whose bits are set. The input may have any strides, and the output is dense. */
Status gpu_reduce(Gpu *gpu, Reduction reduction, const View *input, unsigned axes, const View *output, Error *err);
/* As GatherElements, where `indices` is broadcast to the output. All may have any strides. */
Status gpu_gather_elements(const Call *call, const View *data, int axis, const View *indices, const View *output);
/* A layer or RMS norm of any width, with its statistics as outputs, in several passes. */
Status run_norm_in_passes(const Call *call);

/* What follows a product. The views may be NULL; `bias` and `residual` are dense. */
typedef struct {
    float scale;
    const View *bias;
    MapOperation activation;
    const View *residual;
    const View *halves;     /* makes it a gated product, as in ProductArgs; the bias must then be a whole buffer */
    bool has_short_factors; /* TF32 holds them exactly */
} Epilogue;

/* The form for a product of many rows, whose results have this type. */
MapOperation cheapest_activation(MapOperation activation, DType dtype);
/* Says once what would be faster, if a product is large enough for that to matter. */
void advise_on_float32(Gpu *gpu, DType dtype, double multiplications);

/* As MatMul, for operands of two or more axes and a dense output that has the product's elements. */
Status gpu_product(const Call *call, const View *left, const View *right, Epilogue epilogue, const View *output);

/* A norm over rows of `width` elements. The views are dense, but for the stride of a term's rows. All but the first
 * term, scale and output may be NULL.
 */
typedef struct {
    int64_t width;
    const View *terms[NORM_MAX_TERMS], *term_rows[NORM_MAX_TERMS];
    const View *bias, *scale, *shift, *output, *sum;
    float epsilon;
    bool centred;
} Norm;

Status gpu_norm(Gpu *gpu, const Norm *norm, Error *err);

/* Fails unless the indices, which are on the host, lie in [-limit, limit). */
Status check_indices(const View *indices, int64_t limit, Error *err);

#endif
