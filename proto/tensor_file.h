#ifndef PROTO_TENSOR_FILE_H
#define PROTO_TENSOR_FILE_H

/* Tensors in files of their own: ONNX's TensorProto (.pb) and NumPy's .npy. */

#include "graph/graph.h"

typedef enum { TENSOR_FORMAT_PB, TENSOR_FORMAT_NPY } TensorFormat;

typedef struct {
    const char *name;
    const Tensor *tensor;
} TensorFile;

typedef struct {
    TensorFormat format;
    VECTOR(TensorFile) files;
} TensorFolder;

/* The content tells the format. The tensor is resident, and its name is empty unless the file holds one. */
Status tensor_file_read(Arena *arena, const char *path, TensorFile *file, Error *err);
/* Replaces the file whole, or leaves it as it was. NumPy has no bfloat16, and gets float32 for it. */
Status tensor_file_write(Arena *arena, const char *path, TensorFormat format, TensorFile file, Error *err);

/*
 * Reads a folder's input_N.pb files or, if there are none, its NAME.npy files, and names each after the input of
 * `graph` that it is for. Integers of another width are converted if they fit. Whether the names, types and shapes
 * suit the graph is left to the caller.
 */
Status tensor_folder_read(Arena *arena, const char *path, const Graph *graph, TensorFolder *folder, Error *err);
/* Writes output_N.pb or NAME.npy, with '_' for what a file's name cannot hold. Makes the folder if need be. */
Status tensor_folder_write(Arena *arena, const char *path, const TensorFolder *folder, Error *err);

#endif
