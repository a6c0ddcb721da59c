#include "tests/unit/optimizer/run_pass.h"

#include "simplify/simplify.h"

Status run_pass(SmallModel *small, Status (*pass)(Rewrite *rw), FuseOptions options, Report *report)
{
    *report = (Report){0};
    Rewrite rw = {.model = small->model,
                  .graph = small->graph,
                  .options = &options,
                  .report = report,
                  .build = small->build,
                  .scratch = small->arena,
                  .err = small->err};
    TRY(simplify_graph(small->graph, small->err));
    TRY(pass(&rw));
    TRY(upgrade_opset(small->model, rw.opset, small->err));
    TRY(tidy_graph(small->graph, small->err));
    return infer_graph(small->graph, small->err);
}

Report run_pass_keeping(SmallModel *small, Value *output, Status (*pass)(Rewrite *rw), FuseOptions options,
                        double tolerance)
{
    Report report;
    add_output(small, output);
    const Tensor *expected = evaluate_model(small);
    ASSERT_OK(small, run_pass(small, pass, options, &report));
    assert_close(evaluate_model(small), expected, tolerance);
    return report;
}
