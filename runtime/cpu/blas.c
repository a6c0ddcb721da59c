#include "runtime/cpu/blas.h"

#include <dlfcn.h>
#include <sys/resource.h>

/* From the CBLAS standard. */
enum { ROW_MAJOR = 101, AS_IT_IS = 111, TRANSPOSED = 112 };

static const char library_name[] = "libopenblas.so.0";

/* OpenBLAS reserves large buffers when it is loaded, and hangs or ends the process if it cannot. */
static bool has_address_space(void)
{
    struct rlimit limit;
    return getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur == RLIM_INFINITY;
}

/* Its thread count belongs to the process, so a copy that the host program loaded is used as it is or not at all. */
static void *open_single_threaded(void)
{
    void *library = dlopen(library_name, RTLD_NOW | RTLD_NOLOAD);
    bool is_ours = !library;
    if (is_ours)
        library = dlopen(library_name, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return NULL;
    void (*set_threads)(int) = (void (*)(int))dlsym(library, "openblas_set_num_threads");
    int (*get_threads)(void) = (int (*)(void))dlsym(library, "openblas_get_num_threads");
    if (is_ours && set_threads)
        set_threads(1);
    return get_threads && get_threads() == 1 ? library : NULL;
}

/* It is never closed: its idle threads outlive any one session. */
bool blas_open(Blas *blas)
{
    if (!blas->tried) {
        blas->tried = true;
        void *library = has_address_space() ? open_single_threaded() : NULL;
        if (library)
            *(void **)&blas->sgemm = dlsym(library, "cblas_sgemm");
    }
    return blas->sgemm;
}

static bool is_row_major(Matrix matrix, int64_t columns)
{
    return matrix.column_stride == 1 && matrix.row_stride >= columns;
}

bool blas_takes(Matrix matrix, int64_t rows, int64_t columns)
{
    bool column_major = matrix.row_stride == 1 && matrix.column_stride >= rows;
    return (is_row_major(matrix, columns) || column_major) && rows <= INT32_MAX && columns <= INT32_MAX &&
           matrix.row_stride <= INT32_MAX && matrix.column_stride <= INT32_MAX;
}

void blas_multiply(const Blas *blas, const BlasProduct *product)
{
    Matrix a = product->left, b = product->right;
    bool a_plain = is_row_major(a, product->depth), b_plain = is_row_major(b, product->columns);
    blas->sgemm(ROW_MAJOR, a_plain ? AS_IT_IS : TRANSPOSED, b_plain ? AS_IT_IS : TRANSPOSED, (int)product->rows,
                (int)product->columns, (int)product->depth, product->alpha, a.data,
                (int)(a_plain ? a.row_stride : a.column_stride), b.data,
                (int)(b_plain ? b.row_stride : b.column_stride), 0, product->result, (int)product->columns);
}
