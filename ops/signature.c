#include "ops/signature.h"

#include "ops/infer.h"

#include <string.h>

static bool count_fits(Arity arity, int count)
{
    return count >= arity.least && count <= arity.most;
}

/* Those that a later version adds do no harm while they are left out. */
static int listed_inputs(const OpDef *op, const Node *node)
{
    int count = node->input_count;
    while (count > op->inputs.most && !node->inputs[count - 1] && strcmp(op->domain, DOMAIN_MICROSOFT) == 0)
        count--;
    return count;
}

bool arity_fits(const OpDef *op, const Node *node)
{
    return count_fits(op->inputs, listed_inputs(op, node)) && count_fits(op->outputs, node->output_count);
}

static bool has_word(const char *words, const char *word)
{
    for (size_t length; words && *words; words += length + (words[length] == ' ')) {
        length = strcspn(words, " ");
        if (length == strlen(word) && strncmp(words, word, length) == 0)
            return true;
    }
    return false;
}

bool op_knows_attribute(const OpDef *op, const char *name)
{
    return strcmp(op->domain, DOMAIN_MICROSOFT) != 0 || has_word(op->attributes, name);
}

static Status check_flags(const OpDef *op, const Infer *infer)
{
    const Attributes *attributes = &infer->node->attributes;
    for (size_t i = 0; op->flags && i < attributes->count; i++) {
        const Attribute *flag = &attributes->items[i];
        const int64_t value = flag->kind == ATTRIBUTE_INT && flag->ints ? flag->ints[0] : 0;
        if (value != 0 && value != 1 && has_word(op->flags, flag->name))
            return unsupported(infer, "%s is %" PRId64 ", and we implement only 0 and 1", flag->name, value);
    }
    return OK;
}

Status check_extensions(const OpDef *op, const Node *node, Error *err)
{
    if (strcmp(op->domain, DOMAIN_MICROSOFT) != 0)
        return OK;
    for (size_t i = 0; i < node->attributes.count; i++)
        if (!op_knows_attribute(op, node->attributes.items[i].name))
            return fail(err, UNSUPPORTED, "we do not know the attribute '%s'", node->attributes.items[i].name);
    for (int i = op->inputs.most; i < node->input_count; i++)
        if (node->inputs[i])
            return fail(err, UNSUPPORTED, "we do not know input %d ('%s')", i, node->inputs[i]->name);
    if (node->output_count > op->outputs.most)
        return fail(err, UNSUPPORTED, "we do not know output %d", op->outputs.most);
    return OK;
}

static Status check_list(const Infer *infer, const char *noun, Arity arity, int count, Value *const *values)
{
    if (count < arity.least)
        return reject(infer, "has %d %ss, but needs at least %d", count, noun, arity.least);
    if (count > arity.most)
        return reject(infer, "has %d %ss, but may have at most %d", count, noun, arity.most);
    int required = arity.most == VARIADIC && arity.least > 0 ? count : arity.least;
    for (int i = 0; i < required; i++)
        if (!values[i])
            return reject(infer, "%s %d is missing", noun, i);
    return OK;
}

static TypeRule rule_at(const TypeRule *rules, int capacity, Arity arity, int index)
{
    if (arity.most != VARIADIC)
        return index < capacity ? rules[index] : T_CUSTOM;
    int last = index < capacity ? index : capacity - 1;
    while (last > 0 && rules[last] == T_CUSTOM)
        last--;
    return rules[last];
}

static TypeRule input_rule(const OpDef *op, int index)
{
    return rule_at(op->takes, MAX_TYPED_INPUTS, op->inputs, index);
}

/* The type that an input shares with those declared to be like it, if any of them has a known one. */
static DType shared_dtype(const OpDef *op, const Infer *infer, int leader, TypeRule followers)
{
    for (int i = leader; i < infer->node->input_count; i++)
        if (infer->in[i] && infer->in[i]->dtype != DTYPE_UNKNOWN && (i == leader || input_rule(op, i) == followers))
            return infer->in[i]->dtype;
    return DTYPE_UNKNOWN;
}

/* Unknown for a rule that allows several. */
static DType only_dtype(const OpDef *op, const Infer *infer, TypeRule rule)
{
    switch (rule) {
    case T_AS_0:
        return shared_dtype(op, infer, 0, rule);
    case T_AS_1:
        return shared_dtype(op, infer, 1, rule);
    case T_BOOL:
        return DTYPE_BOOL;
    case T_UINT8:
        return DTYPE_UINT8;
    case T_INT32:
        return DTYPE_INT32;
    case T_INT64:
        return DTYPE_INT64;
    case T_FLOAT32:
        return DTYPE_FLOAT32;
    default:
        return DTYPE_UNKNOWN;
    }
}

/* NULL if the type is in the rule's class. */
static const char *missed_class(TypeRule rule, DType dtype)
{
    switch (rule) {
    case T_BYTE:
        return dtype == DTYPE_INT8 || dtype == DTYPE_UINT8 ? NULL : "int8 or uint8";
    case T_INDEX:
        return dtype == DTYPE_INT32 || dtype == DTYPE_INT64 ? NULL : "int32 or int64";
    case T_INTEGER:
        return dtype_is_integer(dtype) ? NULL : "an integer";
    case T_FLOAT:
        return dtype_is_float(dtype) ? NULL : "a float of 16 bits or more";
    case T_NUMBER:
        return dtype_is_number(dtype) ? NULL : "an ordinary number";
    case T_ANY:
        return dtype_size(dtype) ? NULL : "a type of whole bytes";
    case T_PACKED:
        return dtype_bits(dtype) ? NULL : "a type of fixed size";
    default:
        return NULL;
    }
}

static Status check_input(const OpDef *op, const Infer *infer, int index)
{
    const Type *type = infer->in[index];
    if (!type || (type->dtype == DTYPE_UNKNOWN && (infer->pool || type->rank == RANK_UNKNOWN)))
        return OK;
    TypeRule rule = input_rule(op, index);
    DType only = only_dtype(op, infer, rule);
    if (only != DTYPE_UNKNOWN && only != type->dtype)
        return reject(infer, "input %d is %s, but must be %s", index, dtype_name(type->dtype), dtype_name(only));
    const char *wanted = missed_class(rule, type->dtype);
    if (!wanted)
        return OK;
    if (dtype_is_number(type->dtype) || rule == T_INDEX)
        return reject(infer, "input %d is %s, but must be %s", index, dtype_name(type->dtype), wanted);
    /* ONNX may well allow it, and its shape follows all the same. */
    if (!is_to_run(infer))
        return OK;
    return unsupported(infer, "input %d is %s, but we implement only %s", index, dtype_name(type->dtype), wanted);
}

Status apply_signature(const OpDef *op, Infer *infer)
{
    const Node *node = infer->node;
    for (int i = 0; i < node->output_count; i++)
        infer->out[i] = type_unknown();
    TRY(check_extensions(op, node, infer->err));
    for (int i = 0; i < node->output_count; i++)
        infer->out[i].dtype = only_dtype(op, infer, rule_at(op->gives, MAX_TYPED_OUTPUTS, op->outputs, i));
    TRY(check_list(infer, "input", op->inputs, listed_inputs(op, node), node->inputs));
    TRY(check_list(infer, "output", op->outputs, node->output_count, node->outputs));
    for (int i = 0; i < node->input_count; i++)
        TRY(check_input(op, infer, i));
    return check_flags(op, infer);
}
