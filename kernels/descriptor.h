/* Names a kernel to code that has no CUDA toolkit. */
#ifndef KERNELS_DESCRIPTOR_H
#define KERNELS_DESCRIPTOR_H

#include <assert.h>
#include <stdint.h>

enum { KERNEL_NAME_CAPACITY = 12, MOST_ARGUMENT_BYTES = 512 };

typedef struct {
    char name[KERNEL_NAME_CAPACITY];
    uint32_t argument_bytes;
} KernelDescriptor;

/* Stands after a kernel's struct of arguments. DEFINE_KERNEL gives it its code, and QUEUE_LAUNCH launches it. */
#define DECLARE_KERNEL(name, Arguments)                                                                                \
    typedef Arguments name##_arguments;                                                                                \
    static_assert(sizeof(Arguments) <= MOST_ARGUMENT_BYTES && sizeof #name <= KERNEL_NAME_CAPACITY, #name)

#define KERNEL_DESCRIPTOR(name)                                                                                        \
    {                                                                                                                  \
#name, sizeof(name##_arguments)                                                                                \
    }

#endif
