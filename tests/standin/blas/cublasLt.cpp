// The part of cuBLASLt that mgrt calls, with the real header's signatures and documented rules.

#include <cublasLt.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <set>
#include <vector>

#include "driver.h"

struct cublasLtContext { CUcontext context; };

namespace {

// Like the real ones, these start with their defaults, and each has its own width.
struct Attribute { size_t size; int64_t value; };
struct Descriptor {
    std::map<int, Attribute> attributes;
    int64_t operator[](int name) const { return attributes.at(name).value; }
};
constexpr int COMPUTE = -1, SCALE = -2;

// What an algorithm was chosen for, and relies on.
struct Algorithm {
    uint32_t alignments[5];  // of A, B, C, D and the bias
    uint32_t parts;          // into which the sum is split
    uint64_t workspace;
};
static_assert(sizeof(Algorithm) <= sizeof(cublasLtMatmulAlgo_t));

constexpr int64_t SPLIT_DEPTH = 1024;
bool has_algorithms = true;

#define REQUIRE(condition, error) \
    if (!(condition)) return refuse(CUBLAS_STATUS_##error, #condition)
#define COUNTED if (standin_note(__func__)) return CUBLAS_STATUS_INTERNAL_ERROR

cublasStatus_t refuse(cublasStatus_t error, const char* rule) {
    fprintf(stderr, "stand-in cuBLASLt: a call broke the rule `%s`\n", rule);
    return error;
}

const Descriptor& of(const void* handle) { return *static_cast<const Descriptor*>(handle); }

template <class Handle> cublasStatus_t create(Handle* handle, std::map<int, Attribute> defaults) {
    *handle = reinterpret_cast<Handle>(new Descriptor{defaults});
    standin_own("descriptor", 1);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t destroy(void* handle) {
    delete static_cast<Descriptor*>(handle);
    standin_own("descriptor", -1);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t set(void* handle, int name, const void* value, size_t size) {
    auto& attributes = static_cast<Descriptor*>(handle)->attributes;
    REQUIRE(attributes.count(name), NOT_SUPPORTED);
    REQUIRE(value && size == attributes[name].size, INVALID_VALUE);
    attributes[name].value = 0;
    std::memcpy(&attributes[name].value, value, size);
    return CUBLAS_STATUS_SUCCESS;
}

size_t width(int64_t type) { return type == CUDA_R_64F ? 8 : type == CUDA_R_32F ? 4 : 2; }

uint32_t alignment(int64_t address) { return std::min<uint64_t>(address & -address, 256); }

// A matrix after its operation, in the host's memory once it has been located.
struct Matrix {
    int64_t type, rows, columns, row_step, column_step, batch, batch_step;
    char* data = nullptr;

    Matrix(const void* handle, int64_t operation = CUBLAS_OP_N) {
        const Descriptor& layout = of(handle);
        type = layout[CUBLASLT_MATRIX_LAYOUT_TYPE];
        rows = layout[CUBLASLT_MATRIX_LAYOUT_ROWS], columns = layout[CUBLASLT_MATRIX_LAYOUT_COLS];
        row_step = 1, column_step = layout[CUBLASLT_MATRIX_LAYOUT_LD];
        batch = layout[CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT];
        batch_step = layout[CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET];
        if (operation == CUBLAS_OP_T) std::swap(rows, columns), std::swap(row_step, column_step);
    }
    size_t at(int64_t b, int64_t i, int64_t j) const {
        return (b * batch_step + i * row_step + j * column_step) * width(type);
    }
    bool locate(const void* address) {
        const size_t size = at(batch - 1, rows - 1, columns - 1) + width(type);
        return (data = static_cast<char*>(standin_locate(address, size)));
    }
    template <class Action> auto with(size_t offset, Action action) const {
        char* element = data + offset;
        if (type == CUDA_R_16F) return action(*reinterpret_cast<_Float16*>(element));
        if (type == CUDA_R_16BF) return action(*reinterpret_cast<__nv_bfloat16*>(element));
        if (type == CUDA_R_32F) return action(*reinterpret_cast<float*>(element));
        return action(*reinterpret_cast<double*>(element));
    }
    double get(int64_t b, int64_t i, int64_t j) const {
        return with(at(b, i, j), [](auto& element) { return double(element); });
    }
    void put(int64_t b, int64_t i, int64_t j, double value) const {
        with(at(b, i, j), [=](auto& element) { element = value; });
    }
};

struct Problem {
    Descriptor operation;
    Matrix a, b, c, d, bias;

    Problem(const void* given, const void* A, const void* B, const void* C, const void* D)
        : operation(of(given)), a(A, operation[CUBLASLT_MATMUL_DESC_TRANSA]),
          b(B, operation[CUBLASLT_MATMUL_DESC_TRANSB]), c(C), d(D), bias(D) {
        bias.column_step = bias.batch_step = 0;
    }
    int64_t bias_address() const { return operation[CUBLASLT_MATMUL_DESC_BIAS_POINTER]; }
    bool has_bias() const {
        return operation[CUBLASLT_MATMUL_DESC_EPILOGUE] == CUBLASLT_EPILOGUE_BIAS;
    }

    cublasStatus_t validate(cublasLtHandle_t handle) const {
        CUcontext current;
        cuCtxGetCurrent(&current);
        REQUIRE(handle && handle->context == current, NOT_INITIALIZED);
        for (int name : {CUBLASLT_MATMUL_DESC_TRANSA, CUBLASLT_MATMUL_DESC_TRANSB}) {
            const int64_t transpose = operation[name];
            REQUIRE(transpose == CUBLAS_OP_N || transpose == CUBLAS_OP_T, INVALID_VALUE);
        }
        const int64_t epilogue = operation[CUBLASLT_MATMUL_DESC_EPILOGUE];
        REQUIRE(has_bias() ? bias_address() : epilogue == CUBLASLT_EPILOGUE_DEFAULT, INVALID_VALUE);
        REQUIRE(a.rows == d.rows && b.columns == d.columns && a.columns == b.rows, INVALID_VALUE);
        REQUIRE(c.rows == d.rows && c.columns == d.columns, INVALID_VALUE);
        for (const Matrix& each : {a, b, c, d}) {
            REQUIRE(each.batch == d.batch && each.batch > 0 && each.batch_step >= 0, INVALID_VALUE);
        }
        REQUIRE(d.batch == 1 || d.batch_step > 0, INVALID_VALUE);
        // The documented table: compute type, scale type, type of A and B, and type of C and D.
        static const std::set<std::vector<int64_t>> supported = {
            {CUBLAS_COMPUTE_32F, CUDA_R_32F, CUDA_R_16F, CUDA_R_16F},
            {CUBLAS_COMPUTE_32F, CUDA_R_32F, CUDA_R_16F, CUDA_R_32F},
            {CUBLAS_COMPUTE_32F, CUDA_R_32F, CUDA_R_16BF, CUDA_R_16BF},
            {CUBLAS_COMPUTE_32F, CUDA_R_32F, CUDA_R_16BF, CUDA_R_32F},
            {CUBLAS_COMPUTE_32F, CUDA_R_32F, CUDA_R_32F, CUDA_R_32F},
            {CUBLAS_COMPUTE_32F_FAST_TF32, CUDA_R_32F, CUDA_R_32F, CUDA_R_32F},
            {CUBLAS_COMPUTE_64F, CUDA_R_64F, CUDA_R_64F, CUDA_R_64F},
        };
        const std::vector<int64_t> types = {operation[COMPUTE], operation[SCALE], a.type, d.type};
        REQUIRE(a.type == b.type && c.type == d.type && supported.count(types), NOT_SUPPORTED);
        return CUBLAS_STATUS_SUCCESS;
    }

    double operand(double value) const {
        if (operation[COMPUTE] != CUBLAS_COMPUTE_32F_FAST_TF32) return value;
        return __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, float(value)) & ~0x1FFFu);
    }

    void multiply(double alpha, double beta) const {
        const int64_t m = d.rows, depth = a.columns;
        std::vector<double> left(m * depth), sums(m);
        for (int64_t batch = 0; batch < d.batch; batch++) {
            for (int64_t at = 0; at < m * depth; at++) {
                left[at] = operand(a.get(batch, at % m, at / m));
            }
            for (int64_t j = 0; j < d.columns; j++) {
                std::fill(sums.begin(), sums.end(), 0);
                for (int64_t k = 0; k < depth; k++) {
                    const double right = operand(b.get(batch, k, j));
                    for (int64_t i = 0; i < m; i++) sums[i] += left[k * m + i] * right;
                }
                for (int64_t i = 0; i < m; i++) {
                    const double added = beta ? beta * c.get(batch, i, j) : 0;
                    const double shift = has_bias() ? bias.get(0, i, 0) : 0;
                    d.put(batch, i, j, alpha * sums[i] + added + shift);
                }
            }
        }
    }
};

}  // namespace

extern "C" void standin_set_algorithms(int exist) { has_algorithms = exist; }

size_t cublasLtGetVersion() {
    return CUBLAS_VER_MAJOR * 10000 + CUBLAS_VER_MINOR * 100 + CUBLAS_VER_PATCH;
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
    COUNTED;
    CUcontext current;
    cuCtxGetCurrent(&current);
    REQUIRE(current, NOT_INITIALIZED);
    *handle = new cublasLtContext{current};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
    delete handle;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutCreate(
    cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t rows, uint64_t columns,
    int64_t pitch
) {
    COUNTED;
    REQUIRE(0 < rows && rows <= INT32_MAX && 0 < columns && columns <= INT32_MAX, INVALID_VALUE);
    REQUIRE(pitch >= int64_t(rows), INVALID_VALUE);
    return create(layout, {
        {CUBLASLT_MATRIX_LAYOUT_TYPE, {4, type}},
        {CUBLASLT_MATRIX_LAYOUT_ROWS, {8, int64_t(rows)}},
        {CUBLASLT_MATRIX_LAYOUT_COLS, {8, int64_t(columns)}},
        {CUBLASLT_MATRIX_LAYOUT_LD, {8, pitch}},
        {CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, {4, 1}},
        {CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, {8, 0}},
    });
}

cublasStatus_t cublasLtMatmulDescCreate(
    cublasLtMatmulDesc_t* operation, cublasComputeType_t compute, cudaDataType_t scale
) {
    COUNTED;
    return create(operation, {
        {COMPUTE, {4, compute}},
        {SCALE, {4, scale}},
        {CUBLASLT_MATMUL_DESC_TRANSA, {4, CUBLAS_OP_N}},
        {CUBLASLT_MATMUL_DESC_TRANSB, {4, CUBLAS_OP_N}},
        {CUBLASLT_MATMUL_DESC_EPILOGUE, {4, CUBLASLT_EPILOGUE_DEFAULT}},
        {CUBLASLT_MATMUL_DESC_BIAS_POINTER, {8, 0}},
    });
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
    COUNTED;
    return create(preference, {
        {CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, {8, 0}},
        {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, {4, CUBLASLT_REDUCTION_SCHEME_MASK}},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, {4, 256}},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, {4, 256}},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, {4, 256}},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, {4, 256}},
    });
}

#define SET_AND_DESTROY(Kind, Name)                                                      \
    cublasStatus_t Kind##SetAttribute(                                                   \
        Kind##_t handle, Kind##Name##_t name, const void* value, size_t size             \
    ) {                                                                                  \
        COUNTED;                                                                         \
        return set(handle, name, value, size);                                           \
    }                                                                                    \
    cublasStatus_t Kind##Destroy(Kind##_t handle) { return destroy(handle); }
SET_AND_DESTROY(cublasLtMatrixLayout, Attribute)
SET_AND_DESTROY(cublasLtMatmulDesc, Attributes)
SET_AND_DESTROY(cublasLtMatmulPreference, Attributes)

// It takes all that it is allowed: the whole workspace, and every alignment that was promised.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, cublasLtMatrixLayout_t A,
    cublasLtMatrixLayout_t B, cublasLtMatrixLayout_t C, cublasLtMatrixLayout_t D,
    cublasLtMatmulPreference_t preference, int wanted, cublasLtMatmulHeuristicResult_t results[],
    int* count
) {
    COUNTED;
    const Problem problem(operation, A, B, C, D);
    const Descriptor& wishes = of(preference);
    if (const cublasStatus_t error = problem.validate(handle)) return error;
    REQUIRE(wanted > 0, INVALID_VALUE);
    // The real one would accept the others, and then round a half type's partial sums.
    const int64_t schemes = wishes[CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK];
    REQUIRE(schemes == CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, INVALID_VALUE);
    if (!(*count = has_algorithms)) return CUBLAS_STATUS_NOT_SUPPORTED;
    const Algorithm algorithm = {
        {
            uint32_t(wishes[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES]),
            uint32_t(wishes[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES]),
            uint32_t(wishes[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES]),
            uint32_t(wishes[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES]),
            problem.has_bias() ? alignment(problem.bias_address()) : 1,
        },
        problem.a.columns >= SPLIT_DEPTH ? 2u : 1u,
        uint64_t(wishes[CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES]),
    };
    results[0] = {{}, algorithm.workspace, CUBLAS_STATUS_SUCCESS, 1};
    std::memcpy(&results[0].algo, &algorithm, sizeof algorithm);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(
    cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, const void* alpha, const void* A,
    cublasLtMatrixLayout_t A_layout, const void* B, cublasLtMatrixLayout_t B_layout,
    const void* beta, const void* C, cublasLtMatrixLayout_t C_layout, void* D,
    cublasLtMatrixLayout_t D_layout, const cublasLtMatmulAlgo_t* chosen, void* workspace,
    size_t workspace_bytes, cudaStream_t stream
) {
    COUNTED;
    Problem problem(operation, A_layout, B_layout, C_layout, D_layout);
    if (const cublasStatus_t error = problem.validate(handle)) return error;
    REQUIRE(chosen && alpha && beta && A && B && C && D && A != D && B != D, INVALID_VALUE);
    const Matrix &c = problem.c, &d = problem.d;
    const bool are_alike = c.column_step == d.column_step && c.batch_step == d.batch_step;
    REQUIRE(C != D || are_alike, INVALID_VALUE);
    Algorithm algorithm;
    std::memcpy(&algorithm, chosen, sizeof algorithm);
    REQUIRE(workspace_bytes >= algorithm.workspace && size_t(workspace) % 256 == 0, INVALID_VALUE);
    const void* const bias = reinterpret_cast<void*>(problem.bias_address());
    const void* const addresses[] = {A, B, C, D, bias};
    for (int i = 0; i < 5; i++) {
        REQUIRE(size_t(addresses[i]) % algorithm.alignments[i] == 0, NOT_SUPPORTED);
    }

    const auto number = [&](const void* given) {
        return d.type == CUDA_R_64F ? *(const double*)given : *(const float*)given;
    };
    const Work use_workspace = [=] {
        void* bytes = standin_locate(workspace, workspace_bytes);
        return bytes ? std::memset(bytes, 0xFF, workspace_bytes), 0 : CUDA_ERROR_ILLEGAL_ADDRESS;
    };
    const Work multiply = [=, alpha = number(alpha), beta = number(beta)]() mutable {
        standin_note("library product");
        const bool exist = problem.a.locate(A) && problem.b.locate(B) && problem.c.locate(C) &&
            problem.d.locate(D) && (!problem.has_bias() || problem.bias.locate(bias));
        if (!exist || use_workspace()) return int(CUDA_ERROR_ILLEGAL_ADDRESS);
        return problem.multiply(alpha, beta), 0;
    };
    const bool failed = standin_enqueue(stream, multiply) ||
        (algorithm.parts > 1 && standin_enqueue(stream, use_workspace));
    return failed ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_SUCCESS;
}
