/* The attention folder's calls, as kernels like the others. */

#include "kernels/kernels.h"

DEFINE_KERNEL(attention)
{
    return attention_run(stream->attention, args->kernel, &args->args, stream->stream);
}

DEFINE_KERNEL(rotary)
{
    return rotary_run(args, stream->stream);
}
