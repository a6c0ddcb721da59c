#include "proto/mistaken.h"

#include <ctype.h>
#include <stdbool.h>
#include <string.h>
#include <strings.h>

enum { SNIFFED_BYTES = 1024, ASCII_END = 0x80 };

#define EXPORT_CURE "; export the model with torch.onnx.export or optimum-cli export onnx"
#define ARCHIVE(kind) "is " kind " archive, not an ONNX file; unpack it first"
#define MAGIC(bytes) bytes, sizeof(bytes) - 1

static const struct {
    size_t offset;
    const char *magic;
    size_t size;
    const char *answer;
} formats[] = {
    {8, MAGIC("{\""), "is a safetensors checkpoint, which holds weights but no graph" EXPORT_CURE},
    {0, MAGIC("\x80\x02"), "is a pickle or an old PyTorch checkpoint, not an ONNX file" EXPORT_CURE},
    {0, MAGIC("\x80\x03"), "is a pickle or an old PyTorch checkpoint, not an ONNX file" EXPORT_CURE},
    {0, MAGIC("\x80\x04"), "is a pickle or an old PyTorch checkpoint, not an ONNX file" EXPORT_CURE},
    {0, MAGIC("\x80\x05"), "is a pickle or an old PyTorch checkpoint, not an ONNX file" EXPORT_CURE},
    {0, MAGIC("GGUF"), "is a GGUF file for llama.cpp, not an ONNX file" EXPORT_CURE},
    {0, MAGIC("\x89HDF"), "is an HDF5 (Keras) file, not an ONNX file; convert it with tf2onnx"},
    {4, MAGIC("TFL3"), "is a TensorFlow Lite model, not an ONNX file; convert it with tf2onnx"},
    {4, MAGIC("ORTM"), "is in ONNX Runtime's .ort format; pass the .onnx file that it was made from"},
    {0, MAGIC("\x93NUMPY"), "is a NumPy array, not an ONNX model"},
    {0, MAGIC("PK\x03\x04"), ARCHIVE("a zip")},
    {0, MAGIC("\x1f\x8b"), ARCHIVE("a gzip")},
    {0, MAGIC("BZh"), ARCHIVE("a bzip2")},
    {0, MAGIC("\3757zXZ"), ARCHIVE("an xz")},
    {0, MAGIC("\x28\xb5\x2f\xfd"), ARCHIVE("a zstd")},
    {0, MAGIC("7z\xbc\xaf"), ARCHIVE("a 7z")},
    {0, MAGIC("Rar!"), ARCHIVE("a rar")},
    {257, MAGIC("ustar"), ARCHIVE("a tar")},
};

static bool has_magic(const Mapping *file, size_t offset, const char *magic, size_t size)
{
    return file->size >= offset + size && memcmp(file->bytes + offset, magic, size) == 0;
}

static size_t head_size(const Mapping *file)
{
    return file->size < SNIFFED_BYTES ? file->size : SNIFFED_BYTES;
}

/* In either case, after any byte order mark and white space. */
static bool text_starts_with(const Mapping *file, const char *start)
{
    size_t at = has_magic(file, 0, MAGIC("\xef\xbb\xbf")) ? 3 : 0, size = strlen(start);
    while (at < head_size(file) && isspace(file->bytes[at]))
        at++;
    return file->size - at >= size && strncasecmp((const char *)file->bytes + at, start, size) == 0;
}

static bool is_text(const Mapping *file)
{
    for (size_t i = 0; i < head_size(file); i++)
        if (file->bytes[i] < ASCII_END && iscntrl(file->bytes[i]) && !isspace(file->bytes[i]))
            return false;
    return file->size > 0;
}

const char *mistaken_download(const Mapping *file)
{
    if (text_starts_with(file, "version https://git-lfs"))
        return "is a Git LFS pointer, not the file itself; fetch that with `git lfs pull`";
    if (text_starts_with(file, "<!doctype html") || text_starts_with(file, "<html") || text_starts_with(file, "<?xml"))
        return "is a web page (HTML or XML) that was saved in place of the file; download it again from its direct "
               "link";
    return NULL;
}

const char *mistaken_format(const Mapping *file)
{
    const char *download = mistaken_download(file);
    if (download)
        return download;
    if (has_magic(file, 0, MAGIC("PK")) && memmem(file->bytes, head_size(file), MAGIC(".pkl")))
        return "is a PyTorch checkpoint (a zip archive from torch.save), not an ONNX file" EXPORT_CURE;
    for (size_t i = 0; i < COUNT_OF(formats); i++)
        if (has_magic(file, formats[i].offset, formats[i].magic, formats[i].size))
            return formats[i].answer;
    if (!is_text(file))
        return NULL;
    if (text_starts_with(file, "<"))
        return "is a web page (HTML) or other markup, not an ONNX file; download it again from its direct link";
    if (text_starts_with(file, "{"))
        return "is JSON text, not an ONNX file; it may be a configuration, or a server's error message";
    return "is text, not an ONNX file, which is binary";
}
