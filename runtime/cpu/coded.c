#include "runtime/cpu/coded.h"

#include "ops/eval.h"

#include <limits.h>

enum { NIBBLE_BITS = 4, WORD_BITS = 32, ROWS_IN_TASK = 16 };

bool can_pack_codes(const Weight *weight)
{
    return weight_blocks(weight) == 1 || weight->block_size % SMALLEST_BYTE_BLOCK == 0;
}

CodedPanel coded_panel(const CodedWeights *weights, int64_t first_column)
{
    CodedPanel panel = weights->first;
    panel.words += first_column * (weights->blocks * panel.block_size * panel.bits / WORD_BITS);
    panel.scales += first_column * weights->blocks;
    panel.zeros = panel.zeros ? panel.zeros + first_column * weights->blocks : NULL;
    panel.totals += first_column;
    panel.bases += first_column;
    return panel;
}

static const float *read_coded(const void *source, const Simd *simd, PanelPlace place, float *buffer)
{
    const CodedPanel panel = coded_panel(source, place.first_column);
    simd->dequantize(&panel, place.first_depth, place.depth, buffer);
    return buffer;
}

typedef struct {
    const Weight *from;
    const CodedWeights *to; /* one for each expert */
    int64_t width, panels;
    WorkerScratch codes;
} Packing;

static inline void pack_words(const uint8_t *codes, int64_t depth, uint32_t *words, int64_t stride, const int bits)
{
    for (int64_t k = 0; k < depth; k += WORD_BITS / bits, words += stride) {
        uint32_t word = 0;
        for (int place = 0; place < WORD_BITS / bits; place++)
            word |= (uint32_t)codes[k + place] << code_shift(place, bits);
        *words = word;
    }
}

static void pack_panel(const void *context, int64_t index, int worker)
{
    const Packing *packing = context;
    const Weight *from = packing->from;
    const int64_t expert = index / packing->panels, width = packing->width, first = index % packing->panels * width;
    const CodedWeights *to = &packing->to[expert];
    const CodedPanel panel = coded_panel(to, first);
    const int64_t depth = to->blocks * panel.block_size;
    uint8_t *codes = (uint8_t *)worker_scratch(&packing->codes, worker);
    for (int64_t k = from->depth; k < depth; k++)
        codes[k] = 0;
    for (int64_t i = 0; i < part_at(first, from->columns, width); i++) {
        weight_read_codes(from, expert, first + i, codes);
        if (panel.bits == NIBBLE_BITS)
            pack_words(codes, depth, panel.words + i, width, NIBBLE_BITS);
        else
            pack_words(codes, depth, panel.words + i, width, CHAR_BIT);
        for (int64_t block = 0; block < to->blocks; block++) {
            panel.scales[block * width + i] = weight_scale(from, expert, first + i, block);
            if (panel.zeros)
                panel.zeros[block * width + i] = weight_zero(from, expert, first + i, block);
        }
        if (to->blocks > 1 || !weight_has_whole_zeros(from))
            continue;
        const int zero = (int)weight_zero(from, expert, first + i, 0);
        int least = UINT8_MAX, largest = 0;
        for (int64_t k = 0; k < from->depth; k++) {
            panel.totals[i] += (uint32_t)(codes[k] - zero);
            least = codes[k] < least ? codes[k] : least;
            largest = codes[k] > largest ? codes[k] : largest;
        }
        panel.bases[i] = base_of_codes(least, largest);
    }
}

static Status allocate_words(const Call *call, int64_t rows, int64_t columns, void *address)
{
    Tensor tensor = {DTYPE_INT32, 2, {rows, columns}};
    TRY(tensor_allocate(call->lasting, &tensor, call->err));
    fill_tensor(&tensor, NULL);
    *(void **)address = tensor.data;
    return OK;
}

static Status allocate_codes(const Call *call, const Weight *weight, int64_t columns, CodedWeights *weights)
{
    const int64_t longest = weight->block_size < weight->depth ? weight->block_size : weight->depth;
    CodedPanel *first = &weights->first;
    *weights = (CodedWeights){.depth = weight->depth, weight_blocks(weight), weight->may_round_input};
    first->bits = weight->bits > NIBBLE_BITS ? CHAR_BIT : NIBBLE_BITS;
    first->block_size = parts_of(longest, SMALLEST_BYTE_BLOCK) * SMALLEST_BYTE_BLOCK;
    first->usual_zero = (float)weight->usual_zero;
    TRY(allocate_words(call, columns, weights->blocks * first->block_size * first->bits / WORD_BITS, &first->words));
    TRY(allocate_words(call, columns, weights->blocks, &first->scales));
    TRY(allocate_words(call, columns, 1, &first->totals));
    TRY(allocate_words(call, columns, 1, &first->bases));
    return weight->zeros.tensor ? allocate_words(call, columns, weights->blocks, &first->zeros) : OK;
}

Status pack_codes(const Call *call, const Weight *weight, Panels *panels)
{
    const Cpu *cpu = call->backend;
    Weight from = *weight;
    CodedWeights *to = NEW_ARRAY(call->lasting, CodedWeights, (size_t)from.experts);
    Packing packing = {&from, to, cpu->simd->panel_width, parts_of(from.columns, cpu->simd->panel_width)};
    TRY(weight_load(call->scratch, &from, call->err));
    for (int64_t expert = 0; expert < from.experts; expert++) {
        TRY(allocate_codes(call, &from, packing.panels * packing.width, &to[expert]));
        panels[expert] = (Panels){read_coded, &to[expert], &to[expert]};
    }
    TRY(cpu_take_for_workers(call, to->blocks * to->first.block_size, &packing.codes));
    thread_pool_run(cpu->threads, from.experts * packing.panels, (double)from.depth * (double)from.columns, pack_panel,
                    &packing);
    return OK;
}

typedef struct {
    const Simd *simd;
    const ByteRows *target;
    int64_t rows, depth;
    const void *source;
    ByteScale by;
} RowJob;

static void fill_rows(const void *context, int64_t index, int worker)
{
    const RowJob *job = context;
    for (int64_t row = index * ROWS_IN_TASK; row < job->rows && row < (index + 1) * ROWS_IN_TASK; row++) {
        if (job->target->is_given)
            job->simd->take_row((const int8_t *)job->source + row * job->depth, job->depth, job->by, job->target, row);
        else
            job->simd->round_row((const float *)job->source + row * job->depth, job->depth, job->target, row);
    }
    (void)worker;
}

static Status make_rows(const Call *call, const CodedWeights *weights, RowJob job, ByteRows *rows)
{
    const Cpu *cpu = call->backend;
    rows->blocks = weights->blocks;
    rows->depth = weights->blocks * weights->first.block_size;
    rows->codes = (int8_t *)cpu_take(call, job.rows * rows->depth * cpu->simd->byte_planes / (int64_t)sizeof(float));
    rows->of_blocks =
        (ByteBlock *)cpu_take(call, job.rows * rows->blocks * (int64_t)(sizeof(ByteBlock) / sizeof(float)));
    if (!rows->codes || !rows->of_blocks)
        return OUT_OF_MEMORY;
    job.simd = cpu->simd;
    job.target = rows;
    job.depth = weights->depth;
    thread_pool_run(cpu->threads, parts_of(job.rows, ROWS_IN_TASK), (double)(job.rows * job.depth) / 2, fill_rows,
                    &job);
    return OK;
}

Status take_byte_rows(const Call *call, const View *bytes, ByteScale by, const Panels *weights, ByteRows *taken)
{
    *taken = (ByteRows){.is_given = true, .zero = by.is_signed ? by.zero : by.zero + INT8_MIN};
    RowJob job = {.rows = view_count(bytes) / weights->coded->depth, .source = view_data(bytes), by};
    return make_rows(call, weights->coded, job, taken);
}

Status round_to_byte_rows(const Call *call, const float *floats, int64_t rows, const Panels *weights, ByteRows *rounded)
{
    *rounded = (ByteRows){0};
    return make_rows(call, weights->coded, (RowJob){.rows = rows, .source = floats}, rounded);
}
