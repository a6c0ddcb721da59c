#include "api/requirements.h"

static Status check_list(const DeclinedList *list, Pass pass, Error *err)
{
    for (size_t i = 0; i < list->count; i++) {
        const Declined *declined = &list->items[i];
        if (declined->pass == pass)
            return fail(err, NOT_MET, "%s is required, but was declined at %s %s: %s", pass_name(pass),
                        declined->op_type, declined->node, declined->reason);
    }
    return OK;
}

static Status check_block(const BlockReport *block, Pass pass, Error *err)
{
    TRY(check_list(&block->declined, pass, err));
    if (block->outcomes[pass] == OUTCOME_DECLINED)
        return fail(err, NOT_MET, "%s is required, but was declined for the block at %s", pass_name(pass), block->name);
    /* The passes that build on fused attention are not even tried without it. */
    if (pass != PASS_NORMS && block->outcomes[pass] != OUTCOME_DONE && !*block->became)
        return fail(err, NOT_MET, "%s is required, but the attention at %s was left alone", pass_name(pass),
                    block->name);
    return OK;
}

Status check_requirements(const Report *report, const bool required[PASS_COUNT], Error *err)
{
    for (Pass pass = 0; pass < PASS_COUNT; pass++) {
        if (!required[pass])
            continue;
        if (!report->blocks.count)
            return fail(err, NOT_MET, "%s is required, but the model has no attention", pass_name(pass));
        for (size_t i = 0; i < report->blocks.count; i++)
            TRY(check_block(report->blocks.items[i], pass, err));
        TRY(check_list(&report->declined, pass, err));
    }
    return OK;
}
