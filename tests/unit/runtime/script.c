#include "tests/unit/runtime/script.h"

#include "graph/table.h"
#include "runtime/inputs/random.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

enum { OPSET = 25, IR_VERSION = 10, RANDOM_STEPS = 128, DECIMAL = 10 };

typedef VECTOR(char *) Words;

typedef struct {
    Arena *arena;
    Script script;
    DType floats, precision;
    Table values;
    Random random;
    Node *last;
} Parser;

static Words split(Arena *arena, const char *text, const char *separators)
{
    Words words = {0};
    char *rest = NULL;
    for (char *word = strtok_r(arena_strdup(arena, text), separators, &rest); word;
         word = strtok_r(NULL, separators, &rest))
        VECTOR_PUSH(arena, words, word);
    return words;
}

static int64_t *integers_of(Arena *arena, Words words)
{
    int64_t *integers = NEW_ARRAY(arena, int64_t, words.count);
    for (size_t i = 0; i < words.count; i++)
        integers[i] = strtoll(words.items[i], NULL, DECIMAL);
    return integers;
}

static DType type_named(const Parser *parser, const char *name)
{
    for (DType dtype = DTYPE_FLOAT32; dtype < DTYPE_COUNT; dtype++)
        if (strcmp(dtype_name(dtype), name) == 0)
            return dtype;
    return parser->floats;
}

static double read_number(const char *word, DType dtype)
{
    double number = strcmp(word, "lowest") == 0 ? -dtype_max(dtype) : strtod(word, NULL), rounded;
    store_double(dtype, &rounded, 0, number);
    return load_double(dtype, &rounded, 0);
}

static Tensor *read_tensor(Parser *parser, Words words)
{
    enum { TYPE = 2, SHAPE, VALUES };
    Arena *arena = parser->arena;
    Words shape = split(arena, strcmp(words.items[SHAPE], "scalar") == 0 ? "" : words.items[SHAPE], "x");
    Words values = split(arena, words.count > VALUES ? words.items[VALUES] : "", ",");
    Tensor *tensor =
        tensor_create(arena, type_named(parser, words.items[TYPE]), (int)shape.count, integers_of(arena, shape), NULL);
    DType precision = strcmp(words.items[TYPE], "float") == 0 ? parser->precision : tensor->dtype;
    if (!values.count && dtype_bits(tensor->dtype) <= CHAR_BIT && tensor->dtype != DTYPE_BOOL) {
        for (size_t i = 0; i < tensor_bytes(tensor); i++)
            ((uint8_t *)tensor->data)[i] = (uint8_t)random_below(&parser->random, UINT8_MAX + 1);
        return tensor;
    }
    for (int64_t i = 0, count = tensor_count(tensor); i < count; i++) {
        double drawn = (double)(random_below(&parser->random, 2 * RANDOM_STEPS) - RANDOM_STEPS) / RANDOM_STEPS;
        store_double(tensor->dtype, tensor->data, i,
                     values.count ? read_number(values.items[i % values.count], precision) : drawn);
    }
    return tensor;
}

static Value *declare_input(Parser *parser, const char *name, const Tensor *tensor)
{
    Port port = {name, tensor->dtype, tensor->rank};
    memcpy(port.sizes, tensor->dims, sizeof port.sizes);
    VECTOR_PUSH(parser->arena, parser->script.inputs, (NamedTensor){name, *tensor});
    return graph_add_input(parser->script.model->graph, port);
}

static void read_attribute(const Parser *parser, Node *node, char *word)
{
    char *text = strchr(word, '=');
    *text++ = '\0';
    Words items = split(parser->arena, text, ",");
    if (*word == '@')
        property_set(parser->arena, &node->metadata, word + 1, text);
    else if (*text == '\'')
        node_set_string(node, word, strtok_r(text, "'", &(char *){NULL}));
    else if (strchr(text, ','))
        node_set_ints(node, word, integers_of(parser->arena, items), items.count);
    else if (strchr(text, '.'))
        node_set_float(node, word, strtof(text, NULL));
    else
        node_set_int(node, word, strcmp(text, "float") == 0 ? parser->floats : *integers_of(parser->arena, items));
}

static void read_node(Parser *parser, Words words)
{
    static const char prefix[] = "ms.";
    bool contributed = strncmp(words.items[1], prefix, strlen(prefix)) == 0;
    Node *node = parser->last =
        node_create(parser->script.model->graph, NULL, contributed ? DOMAIN_MICROSOFT : DOMAIN_ONNX,
                    words.items[1] + (contributed ? strlen(prefix) : 0), words.items[0]);
    for (size_t i = 2; i < words.count; i++) {
        if (strchr(words.items[i], '='))
            read_attribute(parser, node, words.items[i]);
        else
            node_set_input(node, (int)i - 2, table_get_text(&parser->values, words.items[i]));
    }
    Words names = split(parser->arena, words.items[0], ",");
    for (size_t i = 0; i < names.count; i++)
        if (strcmp(names.items[i], "-") != 0)
            *table_slot_text(&parser->values, names.items[i]) = node_add_output(node, (int)i, names.items[i]);
}

static void declare_outputs(Parser *parser, Words names)
{
    for (size_t i = 0; i < names.count; i++)
        graph_add_output(parser->script.model->graph, (Port){names.items[i], .rank = RANK_UNKNOWN},
                         table_get_text(&parser->values, names.items[i]));
    parser->last = NULL;
}

static void read_statement(Parser *parser, Words words)
{
    ck_assert_uint_ge(words.count, 2);
    const char *name = words.items[0];
    if (strcmp(words.items[1], "input") == 0)
        *table_slot_text(&parser->values, name) = declare_input(parser, name, read_tensor(parser, words));
    else if (strcmp(words.items[1], "constant") == 0)
        *table_slot_text(&parser->values, name) =
            graph_add_constant(parser->script.model->graph, name, read_tensor(parser, words));
    else if (strcmp(words.items[1], "outputs") == 0)
        declare_outputs(parser, split(parser->arena, name, ","));
    else
        read_node(parser, words);
}

static Script build(Arena *arena, const char *text, DType floats, DType precision)
{
    Parser parser = {arena, {model_create(arena)}, floats, precision, {.arena = arena}, random_open(0, 0)};
    Model *model = parser.script.model;
    model->ir_version = IR_VERSION;
    model->graph = model->graph ? model->graph : graph_create(model, "script");
    model_set_opset(model, DOMAIN_ONNX, OPSET);
    model_set_opset(model, DOMAIN_MICROSOFT, 1);
    Words statements = split(arena, text, ";");
    for (size_t i = 0; i < statements.count; i++)
        read_statement(&parser, split(arena, statements.items[i], " "));
    for (int i = 0; parser.last && i < parser.last->output_count; i++) {
        Value *output = parser.last->outputs[i];
        if (output)
            graph_add_output(model->graph, (Port){output->name, .rank = RANK_UNKNOWN}, output);
    }
    return parser.script;
}

Script script_build(Arena *arena, const char *text, DType floats)
{
    return build(arena, text, floats, floats);
}

Script script_build_widened(Arena *arena, const char *text, DType floats)
{
    return build(arena, text, DTYPE_FLOAT32, floats);
}

Run script_run(const Script *script)
{
    return (Run){script->inputs.items, script->inputs.count};
}
