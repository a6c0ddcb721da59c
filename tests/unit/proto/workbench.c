#include "tests/unit/proto/workbench.h"

#include "proto/path.h"

#include <stdlib.h>
#include <unistd.h>

Arena *arena;
const char *folder, *model_path;

static void set_up(void)
{
    arena = arena_create();
    /* In memory if possible: the tests sync a great many files. */
    folder =
        mkdtemp(arena_printf(arena, "%s/onnx-fuse-test-XXXXXX", access("/dev/shm", W_OK) == 0 ? "/dev/shm" : "/tmp"));
    ck_assert_ptr_nonnull(folder);
    model_path = path_join(arena, folder, "model.onnx");
}

void empty_folder(void)
{
    FileNames names;
    ck_assert(path_list(arena, folder, "", &names));
    for (size_t i = 0; i < names.count; i++)
        unlink(path_join(arena, folder, names.items[i]));
}

static void tear_down(void)
{
    empty_folder();
    rmdir(folder);
    arena_destroy(arena);
}

void add_workbench(TCase *tests)
{
    tcase_add_checked_fixture(tests, set_up, tear_down);
}

Model *new_model(void)
{
    Model *model = model_create(arena);
    model_set_opset(model, DOMAIN_ONNX, 17);
    return model;
}

Model *load_saved(void)
{
    Model *loaded;
    Error err;
    ck_assert_msg(model_load(arena, model_path, &loaded, &err) == OK, "%s", err.message);
    return loaded;
}

Model *save_and_load(const Model *model)
{
    Error err;
    ck_assert_msg(model_save(model, model_path, NULL, &err) == OK, "%s", err.message);
    return load_saved();
}
