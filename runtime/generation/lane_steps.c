/* A step on the CPU in which each request is a lane of its own; see runtime/lanes.h. It suits any decoder. */

#include "runtime/generation/paged.h"

static Status plan_run(const Engine *engine, const PlanPart *part, Run *run, Error *err)
{
    const Decoder *decoder = engine->parts.main.decoder;
    const Request *request = part->request;
    Feed feed;
    NamedTensor *ids;
    TRY(cache_make_room(request->cache, part->length, err));
    cache_use_pages(request->cache, request->pages.memory.items,
                    (int64_t)request->pages.memory.count * engine->pool.page_tokens, request->held);
    TRY(feed_step(engine, decoder, request, &(Batch){1, part->length, request->held}, &feed, &ids, err));
    convert_elements(DTYPE_INT64, request->text.items + request->held, ids->tensor.dtype, ids->tensor.data,
                     part->length);
    *run = (Run){feed.items, feed.count, request->cache, .last_position_only = true, .logits = &decoder->logits};
    return OK;
}

static void advance(Engine *engine, const PlanPart *part, const Tensor *logits)
{
    Request *request = part->request;
    request->held += part->length;
    engine->tokens_computed += part->length;
    publish_pages(engine, request, request->held);
    if (tokens_left(request) == 0)
        choose_token(engine, request, logits, 0);
}

void step_in_lanes(Engine *engine)
{
    Plan plan;
    Error err;
    make_plan(engine, MOST_RUNNING, &plan);
    Run *runs = NEW_ARRAY(engine->step_arena, Run, plan.count);
    size_t count = 0;
    for (size_t i = 0; i < plan.count; i++) {
        if (plan_run(engine, &plan.parts[i], &runs[count], &err) == OK)
            plan.parts[count++] = plan.parts[i];
        else
            end_with_error(engine, plan.parts[i].request, &err);
    }
    if (count == 0)
        return;
    LaneResult *results = NEW_ARRAY(engine->step_arena, LaneResult, count);
    Status status = session_run_lanes(engine->parts.main.session, runs, count, results, &err);
    for (size_t i = 0; i < count; i++) {
        if (status != OK || results[i].err.status != OK)
            fail_request(engine, plan.parts[i].request, status != OK ? &err : &results[i].err);
        else
            advance(engine, &plan.parts[i], &results[i].logits);
    }
}
