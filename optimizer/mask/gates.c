#include "optimizer/mask/gates.h"

#include <math.h>

typedef struct {
    const Addends *addends;
    const Term *gate, **terms;
    bool clears;
    Cases cases;
} Comparison;

static bool is_fixed(const Term *term)
{
    return term->kind == TERM_NUMBER || (term->kind == TERM_INTEGER && dim_is_constant(term->integer));
}

/* The innermost truth value that decides the term, or NULL. */
static const Term *deciding_condition(const Term *term)
{
    const Term *varying = NULL, *own = term->dtype == DTYPE_BOOL && term->at.value ? term : NULL;
    for (int i = 0; i < MAX_OPERANDS && term->operands[i]; i++) {
        if (is_fixed(term->operands[i]))
            continue;
        if (varying)
            return own;
        varying = term->operands[i];
    }
    const Term *inner = varying && term->kind < TERM_MIN_OVER_KEYS ? deciding_condition(varying) : NULL;
    return inner ? inner : own;
}

static void note_case(const Comparison *comparison, Case when, GateEffect *effect)
{
    Interval gate = evaluate_case(&comparison->cases, comparison->gate, when);
    if (comparison->clears)
        gate = (Interval){1 - gate.high, 1 - gate.low};
    bool is_open = gate.low == 1 && gate.high == 1, is_hidden = false;
    Interval *all = is_open ? &effect->open : &effect->closed;
    for (size_t i = 0; i < comparison->addends->count; i++) {
        double factor = comparison->addends->items[i].factor;
        Interval operands[] = {evaluate_case(&comparison->cases, comparison->terms[i], when), {factor, factor}};
        Interval added = interval_apply(TERM_MUL, DTYPE_FLOAT64, operands);
        is_hidden |= added.high <= MASKED_SCORE;
        *all = interval_hull(*all, added);
    }
    effect->is_binary &= is_open || (gate.low == 0 && gate.high == 0);
    effect->is_covered &= is_open || (is_hidden && gate.low >= 0 && gate.high <= 1);
}

/* Beside the cases of a mask, the gate's own condition is taken both ways, since addends often share it. */
static GateEffect compare(Comparison *comparison)
{
    const Interval nothing = {INFINITY, -INFINITY};
    GateEffect effect = {nothing, nothing, true, true};
    Cases *cases = &comparison->cases;
    const Term *condition = deciding_condition(comparison->gate);
    for (int band = 0; band < cases->band_count; band++) {
        for (int flags = 0; flags < 4 && band_occurs(cases, band); flags++) {
            Case when = {flags & 1, band, flags >> 1};
            if (cases->starts[band] == 0 && when.key_passes != when.query_passes)
                continue;
            cases->pinned = NULL;
            Interval truths = condition ? evaluate_case(cases, condition, when) : (Interval){0, 0};
            cases->pinned = condition;
            for (int truth = truths.low > 0; truth <= (truths.high > 0); truth++) {
                cases->pinned_truth = truth;
                note_case(comparison, when, &effect);
            }
        }
    }
    return effect;
}

GateEffect effect_of_gate(Rewrite *rw, const Scores *scores, Gate gate, const Addends *addends)
{
    if (gate.kind == GATE_DIVIDES)
        return (GateEffect){0};
    mask_analyse(rw, scores, addends, false); /* for the sizes that it settles */
    Arena *arena = arena_create_child(rw->scratch);
    Tracer tracer = key_tracer(rw, scores, arena);
    Comparison comparison = {addends, trace(&tracer, gate.at), NEW_ARRAY(arena, const Term *, addends->count),
                             gate.kind == GATE_CLEARS_IF};
    const Term *all = comparison.gate;
    for (size_t i = 0; i < addends->count; i++) {
        comparison.terms[i] = trace(&tracer, addends->items[i].at);
        all = arena_copy(arena, &(Term){TERM_ADD, DTYPE_FLOAT32, .operands = {all, comparison.terms[i]}}, sizeof *all);
    }
    comparison.cases = cases_of(scores, rw->flow, all);
    comparison.cases.trusts_biases = rw;
    const Padding flag = comparison.cases.flag;
    /* A proof that needs no guard comes first. */
    if (flag.assumes_binary)
        comparison.cases.flag = (Padding){0};
    GateEffect effect = compare(&comparison);
    if (flag.assumes_binary && !(effect.is_binary && effect.is_covered)) {
        comparison.cases.flag = flag;
        effect = compare(&comparison);
        effect.binary_source = flag.source;
    }
    arena_destroy(arena);
    return effect;
}

Value *build_gate(Rewrite *rw, const Scores *scores, Gate gate, DType dtype)
{
    Builder *build = rw->build;
    DType stored = gate.at.value->type.dtype;
    Value *factor = build_addends(rw, scores, &(Addends){&(Addend){gate.at, 1}, 1}, stored);
    if (gate.kind == GATE_DIVIDES || gate.kind == GATE_CLEARS_IF)
        factor = build_op(build, gate.kind == GATE_DIVIDES ? "Reciprocal" : "Not", VALUES(factor));
    return build_cast(build, factor, dtype);
}
