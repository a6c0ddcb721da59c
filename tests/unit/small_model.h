#ifndef TESTS_UNIT_SMALL_MODEL_H
#define TESTS_UNIT_SMALL_MODEL_H

/* Builds a small model in memory, and evaluates it by the reference operators. A fault fails the test. */

#include "simplify/builder.h"
#include "tests/unit/suite.h"

typedef struct {
    Arena *arena;
    Model *model;
    Graph *graph;
    Builder *build;
    Error *err;
} SmallModel;

enum { DYNAMIC = -1 };

/* Evaluation gives every dynamic axis i the size i + 2. */
enum { FIRST_DYNAMIC_SIZE = 2 };

SmallModel small_model(int64_t opset);
void small_model_destroy(SmallModel *small);
/* A graph with a builder of its own, for a branch or a function's body. */
SmallModel small_subgraph(const SmallModel *outer);

Value *add_input(SmallModel *small, DType dtype, int rank, const int64_t *sizes);
void add_output(SmallModel *small, Value *value);
/* A float32 constant with varied elements between -1 and 1. */
Value *add_weight(SmallModel *small, int rank, const int64_t *sizes);
Value *add_number(SmallModel *small, double number);
Value *add_if(SmallModel *small, Value *condition, Graph *then_branch, Graph *else_branch);

size_t count_operator(const Graph *graph, const char *op_type);
/* The first such node. */
Node *find_operator(const Graph *graph, const char *op_type);

/* The first output, for inputs that are the same at each call. Integer inputs hold 0 and 1. */
const Tensor *evaluate_model(const SmallModel *small);
void assert_close(const Tensor *actual, const Tensor *expected, double tolerance);

#define ASSERT_OK(small, step) ck_assert_msg((step) == OK, "%s", (small)->err->message)

#endif
