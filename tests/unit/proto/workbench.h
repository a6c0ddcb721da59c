#ifndef TESTS_UNIT_PROTO_WORKBENCH_H
#define TESTS_UNIT_PROTO_WORKBENCH_H

#include "proto/model_file.h"
#include "tests/unit/suite.h"

/* An arena and an empty folder for each test, and the path of a model in it. */
extern Arena *arena;
extern const char *folder, *model_path;

void add_workbench(TCase *tests);
void empty_folder(void);

/* Of opset 17, with an empty graph. */
Model *new_model(void);
Model *load_saved(void);
Model *save_and_load(const Model *model);

#endif
