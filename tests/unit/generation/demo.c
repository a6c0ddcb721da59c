#include "tests/unit/generation/demo.h"

#include "optimizer/optimizer.h"
#include "proto/model_file.h"

Demo demo_open(const char *name, bool fused)
{
    return demo_open_fused(name, fused ? DEMO_POSITIONS : 0);
}

Demo demo_open_fused(const char *name, int64_t positions)
{
    Demo demo = {arena_create()};
    Model *model;
    ASSERT_DONE(demo, model_load(demo.arena, arena_printf(demo.arena, "models/demo/%s.onnx", name), &model, &demo.err));
    if (positions)
        ASSERT_DONE(demo,
                    optimize(model, &(FuseOptions){.max_positions = positions}, &(Report){0}, &(bool){0}, &demo.err));
    Graph *graph = model->graph;
    for (size_t i = 0; i < graph->inputs.count; i++)
        graph->inputs.items[i].name = arena_printf(demo.arena, "a%zu", i);
    for (size_t i = 0; i < graph->outputs.count; i++)
        graph->outputs.items[i].name = arena_printf(demo.arena, "b%zu", i);
    demo.roles = roles_find(demo.arena, graph);
    SessionOptions options = {DEVICE_CPU, .threads = 1};
    Decoder *decoder = NEW(demo.arena, Decoder);
    decoder_read_on_opening(demo.arena, (PortRoles){0}, decoder, &options);
    demo.decoder = decoder;
    ASSERT_DONE(demo, session_open(model, &options, &demo.session, &demo.err));
    return demo;
}
