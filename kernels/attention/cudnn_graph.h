/* cuDNN's backend interface, opened at run time, and a builder for its graphs of operations. */
#ifndef KERNELS_ATTENTION_CUDNN_GRAPH_H
#define KERNELS_ATTENTION_CUDNN_GRAPH_H

#include <array>
#include <cudnn.h>
#include <dlfcn.h>
#include <vector>

namespace attention::cudnn
{

struct Library {
    static constexpr size_t OLDEST_VERSION = 91000;
    decltype(&cudnnDestroy) destroy_handle;
    decltype(&cudnnSetStream) set_stream;
    decltype(&cudnnBackendCreateDescriptor) create;
    decltype(&cudnnBackendDestroyDescriptor) destroy;
    decltype(&cudnnBackendSetAttribute) set;
    decltype(&cudnnBackendGetAttribute) get;
    decltype(&cudnnBackendFinalize) finalize;
    decltype(&cudnnBackendExecute) execute;
    cudnnHandle_t handle = nullptr; /* NULL if the library is missing or too old */

    /* The library is never unloaded: it registers kernels and exit handlers. */
    Library()
    {
        void *file = dlopen("libcudnn.so.9", RTLD_NOW | RTLD_LOCAL);
        const auto find = [&](auto &function, const char *name) {
            function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(dlsym(file, name));
            return function != nullptr;
        };
        decltype(&cudnnGetVersion) version;
        decltype(&cudnnCreate) create_handle;
        const bool complete = file && find(version, "cudnnGetVersion") && find(create_handle, "cudnnCreate") &&
                              find(destroy_handle, "cudnnDestroy") && find(set_stream, "cudnnSetStream") &&
                              find(create, "cudnnBackendCreateDescriptor") &&
                              find(destroy, "cudnnBackendDestroyDescriptor") && find(set, "cudnnBackendSetAttribute") &&
                              find(get, "cudnnBackendGetAttribute") && find(finalize, "cudnnBackendFinalize") &&
                              find(execute, "cudnnBackendExecute");
        if (!complete || version() < OLDEST_VERSION || create_handle(&handle) != CUDNN_STATUS_SUCCESS)
            handle = nullptr;
    }

    Library(const Library &) = delete;

    ~Library()
    {
        if (handle)
            destroy_handle(handle);
    }
};

using Descriptor = cudnnBackendDescriptor_t;

/* An attribute without values is left unset. */
struct Attribute {
    cudnnBackendAttributeName_t name;
    cudnnBackendAttributeType_t type;
    const void *values;
    int64_t count = 1;
};

inline Attribute link(cudnnBackendAttributeName_t name, const Descriptor &descriptor)
{
    return {name, CUDNN_TYPE_BACKEND_DESCRIPTOR, &descriptor, descriptor ? 1 : 0};
}

/* Owns descriptors, which must outlive all that refers to them. */
class Descriptors
{
  public:
    const Library &library;

    explicit Descriptors(const Library &library) : library(library)
    {
    }

    Descriptors(const Descriptors &) = delete;

    ~Descriptors()
    {
        for (; !owned.empty(); owned.pop_back())
            library.destroy(owned.back());
    }

    /* These two return NULL on failure. */
    Descriptor blank(cudnnBackendDescriptorType_t type)
    {
        Descriptor descriptor = nullptr;
        return library.create(type, &descriptor) == CUDNN_STATUS_SUCCESS ? owned.emplace_back(descriptor) : nullptr;
    }

    Descriptor make(cudnnBackendDescriptorType_t type, std::initializer_list<Attribute> attributes)
    {
        const Descriptor descriptor = blank(type);
        bool good = descriptor != nullptr;
        for (const Attribute &attribute : attributes)
            good = good &&
                   (attribute.count == 0 || library.set(descriptor, attribute.name, attribute.type, attribute.count,
                                                        attribute.values) == CUDNN_STATUS_SUCCESS);
        return good && library.finalize(descriptor) == CUDNN_STATUS_SUCCESS ? descriptor : nullptr;
    }

  private:
    std::vector<Descriptor> owned;
};

constexpr int RANK = 4;
using Sizes = std::array<int64_t, RANK>;

struct Tensor {
    Descriptor descriptor = nullptr;
    Sizes sizes = {};
};

enum class Storage { device, host, none };

/* A step that fails is remembered, and plan() then gives NULL. */
class Graph : public Descriptors
{
  public:
    using Descriptors::Descriptors;

    Tensor tensor(int64_t id, Storage storage, cudnnDataType_t type, Sizes sizes, Sizes strides,
                  const Tensor &row_offsets = {})
    {
        const int64_t alignment = 16;
        const bool is_virtual = storage == Storage::none, by_value = storage == Storage::host;
        return {require(CUDNN_BACKEND_TENSOR_DESCRIPTOR,
                        {{CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, &type},
                         {CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, sizes.data(), RANK},
                         {CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, strides.data(), RANK},
                         {CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, &id},
                         {CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, &alignment},
                         {CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, &is_virtual},
                         {CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, &by_value},
                         link(CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC, row_offsets.descriptor)}),
                sizes};
    }

    Tensor dense(int64_t id, Storage storage, cudnnDataType_t type, Sizes sizes)
    {
        return tensor(id, storage, type, sizes, {sizes[1] * sizes[2] * sizes[3], sizes[2] * sizes[3], sizes[3], 1});
    }

    Tensor intermediate(cudnnDataType_t type, Sizes sizes)
    {
        return dense(next_virtual_id++, Storage::none, type, sizes);
    }

    /* The bounds, if given, are each batch row's real number of rows, columns and depth. */
    void multiply(const Tensor &left, const Tensor &right, const Tensor &product, const Tensor &rows,
                  const Tensor &columns, const Tensor &depth)
    {
        const double padding = 0;
        const Descriptor settings =
            require(CUDNN_BACKEND_MATMUL_DESCRIPTOR,
                    {{CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, &FLOAT},
                     {CUDNN_ATTR_MATMUL_PADDING_VALUE, CUDNN_TYPE_DOUBLE, &padding, columns.descriptor ? 1 : 0}});
        operations.push_back(require(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR,
                                     {link(CUDNN_ATTR_OPERATION_MATMUL_ADESC, left.descriptor),
                                      link(CUDNN_ATTR_OPERATION_MATMUL_BDESC, right.descriptor),
                                      link(CUDNN_ATTR_OPERATION_MATMUL_CDESC, product.descriptor),
                                      link(CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC, rows.descriptor),
                                      link(CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC, columns.descriptor),
                                      link(CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC, depth.descriptor),
                                      link(CUDNN_ATTR_OPERATION_MATMUL_DESC, settings)}));
    }

    struct Step {
        cudnnPointwiseMode_t mode;
        cudnnDataType_t result = CUDNN_DATA_FLOAT;
        cudnnDataType_t arithmetic = result;
        int64_t axis = -1;
    };

    /* The result has the first operand's shape. */
    Tensor pointwise(const Step &step, const Tensor &first, const Tensor &second = {}, const Tensor &condition = {})
    {
        const Tensor result = intermediate(step.result, first.sizes);
        const Descriptor settings =
            require(CUDNN_BACKEND_POINTWISE_DESCRIPTOR,
                    {{CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, &step.mode},
                     {CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, &step.arithmetic},
                     {CUDNN_ATTR_POINTWISE_AXIS, CUDNN_TYPE_INT64, &step.axis, step.axis < 0 ? 0 : 1}});
        operations.push_back(require(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR,
                                     {link(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, settings),
                                      link(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, first.descriptor),
                                      link(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, result.descriptor),
                                      link(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, second.descriptor),
                                      link(CUDNN_ATTR_OPERATION_POINTWISE_TDESC, condition.descriptor)}));
        return result;
    }

    Tensor reduce_last_axis(cudnnReduceTensorOp_t reduction, const Tensor &input)
    {
        const Tensor result = intermediate(FLOAT, {input.sizes[0], input.sizes[1], input.sizes[2], 1});
        const Descriptor settings =
            require(CUDNN_BACKEND_REDUCTION_DESCRIPTOR,
                    {{CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, &FLOAT},
                     {CUDNN_ATTR_REDUCTION_OPERATOR, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, &reduction}});
        operations.push_back(require(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR,
                                     {link(CUDNN_ATTR_OPERATION_REDUCTION_DESC, settings),
                                      link(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, input.descriptor),
                                      link(CUDNN_ATTR_OPERATION_REDUCTION_YDESC, result.descriptor)}));
        return result;
    }

    /* Compiles the first of the engines that cuDNN suggests which takes the graph. */
    Descriptor plan()
    {
        constexpr int MAX_ENGINES = 8;
        const cudnnBackendHeurMode_t mode = CUDNN_HEUR_MODE_A;
        const Descriptor graph = require(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
                                         {{CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR,
                                           operations.data(), int64_t(operations.size())},
                                          {CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, &library.handle}});
        const Descriptor suggestions =
            require(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, {link(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph),
                                                          {CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, &mode}});
        Descriptor engines[MAX_ENGINES];
        for (Descriptor &engine : engines)
            failed |= (engine = blank(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR)) == nullptr;
        int64_t count = 0;
        if (failed || library.get(suggestions, CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR,
                                  MAX_ENGINES, &count, engines) != CUDNN_STATUS_SUCCESS)
            return nullptr;
        Descriptor plan = nullptr;
        for (int i = 0; !plan && i < count && i < MAX_ENGINES; i++)
            plan = make(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR,
                        {link(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, engines[i]),
                         {CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, &library.handle}});
        return plan;
    }

  private:
    static constexpr cudnnDataType_t FLOAT = CUDNN_DATA_FLOAT;
    std::vector<Descriptor> operations;
    int64_t next_virtual_id = 1000; /* above the ids that callers give */
    bool failed = false;

    Descriptor require(cudnnBackendDescriptorType_t type, std::initializer_list<Attribute> attributes)
    {
        const Descriptor descriptor = failed ? nullptr : make(type, attributes);
        failed = descriptor == nullptr;
        return descriptor;
    }
};

} // namespace attention::cudnn

#endif
