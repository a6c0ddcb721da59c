/* Finds and opens the CUDA back end, a shared object, so that all else runs without a toolkit or a driver. */

#include "runtime/device.h"
#include "runtime/session.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LIBRARY_NAME "libonnxfuse_cuda.so"

/* From the folder of the library or program that holds this code. */
static const char *const places[] = {".", "../lib"};

static bool find_own_folder(char folder[PATH_MAX])
{
    Dl_info info;
    struct link_map *object = NULL;
    if (!dladdr1(places, &info, (void **)&object, RTLD_DL_LINKMAP))
        return false;
    if (!realpath(object->l_name[0] ? object->l_name : "/proc/self/exe", folder))
        return false;
    *strrchr(folder, '/') = '\0';
    return true;
}

static bool find_library(char path[PATH_MAX])
{
    char folder[PATH_MAX], candidate[2 * PATH_MAX];
    if (!find_own_folder(folder))
        return false;
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        snprintf(candidate, sizeof candidate, "%s/%s/" LIBRARY_NAME, folder, places[i]);
        if (realpath(candidate, path))
            return true;
    }
    return false;
}

const char *cuda_library_path(Arena *arena)
{
    char path[PATH_MAX];
    return find_library(path) ? arena_strdup(arena, path) : NULL;
}

/* The CUDA libraries take long to load, so a machine with no driver is turned away before that. */
static bool has_driver(void)
{
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NODELETE);
    if (driver)
        dlclose(driver);
    return driver;
}

static Status find_in_library(const char *name, void **function, Error *err)
{
    if (!has_driver())
        return fail(err, DEVICE_ERROR, "no CUDA GPU: this machine has no NVIDIA driver (libcuda.so.1)");
    /* The bare name serves a program that links the static library, wherever it lies. */
    char path[PATH_MAX];
    void *library = dlopen(find_library(path) ? path : LIBRARY_NAME, RTLD_NOW | RTLD_NODELETE);
    if (!library)
        return fail(err, DEVICE_ERROR, "the CUDA back end, which is built where nvcc is found, does not load: %s",
                    dlerror());
    *function = dlsym(library, name);
    dlclose(library);
    return *function ? OK : fail(err, DEVICE_ERROR, LIBRARY_NAME " is not this program's CUDA back end");
}

Status cuda_device_open(const DeviceOptions *options, Device *device, Error *err)
{
    DeviceOpener *open_device;
    TRY(find_in_library(DEVICE_OPENER_NAME, (void **)&open_device, err));
    return open_device(DEVICE_VERSION, options, device, err);
}

uint64_t cuda_devices(void)
{
    DeviceFinder *find_devices;
    Error err;
    return find_in_library(DEVICE_FINDER_NAME, (void **)&find_devices, &err) == OK ? find_devices() : 0;
}
