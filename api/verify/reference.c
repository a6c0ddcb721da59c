#include "api/verify/reference.h"

#include "api/verify/run.h"

#include <math.h>

/* One run says little about the noise of an output with few elements, or about which choices may tip. */
enum { MANY_ELEMENTS = 2048, MANY_ROUTED_ELEMENTS = 32768, MOST_SAMPLES = 6 };

double excess_of(Difference error, Difference tolerance)
{
    return isnan(error.largest) ? INFINITY : fmax(error.largest / tolerance.largest, error.rms / tolerance.rms);
}

Status open_probed(const VerifyOptions *options, Model *model, Session **session, Error *err)
{
    return session_open(model, &(SessionOptions){DEVICE_CPU, .threads = options->session.threads}, session, err);
}

static int samples_for(const Trial *trial, size_t output_count, bool routes)
{
    int64_t many = routes ? MANY_ROUTED_ELEMENTS : MANY_ELEMENTS, fewest = many;
    for (size_t i = 0; i < output_count; i++)
        if (trial->expected[i].finite > 0 && trial->expected[i].finite < fewest)
            fewest = trial->expected[i].finite;
    return (int)fmin(ceil((double)many / (double)fewest), MOST_SAMPLES);
}

Status measure_noise(const Comparison *comparison, Trials *trials, Arena *arena, Error *err)
{
    const VerifyOptions *options = comparison->options;
    Model *model;
    Session *session;
    TRY(options->make_model(options->context, arena, SIDE_ORIGINAL, &model, err));
    TRY(add_noise(model, &comparison->rounding, err));
    TRY(open_probed(options, model, &session, err));
    size_t output_count = model->graph->outputs.count;
    Arena *scratch = arena_create_child(arena);
    for (Trial *trial = trials->items; trial < trials->items + trials->count; trial++) {
        for (int sample = samples_for(trial, output_count, comparison->rounding.original.routes); sample > 0;
             sample--) {
            const Tensor *disturbed;
            TRY(run_feed(session, &trial->feed, scratch, &disturbed, err));
            for (size_t i = 0; i < output_count; i++)
                add_noise_sample(&trial->expected[i], &disturbed[i]);
            arena_reset(scratch);
        }
    }
    return OK;
}

Status set_expectations(const Comparison *comparison, const OutputFacts *outputs, Session *session, Trials *trials,
                        Arena *arena, Error *err)
{
    const Rounding *rounding = &comparison->rounding;
    size_t count = session_graph(session)->outputs.count;
    Witness witness = {&comparison->subject,
                       outputs,
                       count,
                       session,
                       rounding->original.quantizes_operands,
                       NEW_ARRAY(arena, bool, comparison->subject.masks.count *count)};
    for (Trial *trial = trials->items; trial < trials->items + trials->count; trial++) {
        bool **unspecified = find_unspecified(&witness, trial, arena);
        trial->expected = NEW_ARRAY(arena, Expected, count);
        for (size_t i = 0; i < count; i++)
            trial->expected[i] = expect_tensor(&trial->outputs[i], unspecified[i], rounding_least_size(rounding));
    }
    session_close(session);
    if (!rounding_is_coarse(rounding))
        return OK;
    Arena *scratch = arena_create_child(arena);
    Status status = measure_noise(comparison, trials, scratch, err);
    arena_destroy(scratch);
    return status == OK ? OK : add_context(err, "cannot measure the original's noise");
}
