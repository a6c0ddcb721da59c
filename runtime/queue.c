#include "runtime/queue.h"

#include "runtime/sdpa.h"

#include <string.h>

enum { STAGE_BYTES = 16 << 20, STAGE_FOR_DATA = STAGE_BYTES / 4 * 3, STAGE_ALIGNMENT = 64 };
enum { LARGEST_STAGED = 2 << 20, MOST_LAUNCHES = 8192 };
/* An idle device gets this many launches at once, which keep it busy while the rest are planned. */
enum { HEAD_START = 24 };
enum { LARGEST_EXACT_COUNT = 8, FINEST_BUCKET = 16, BUCKETS_PER_DOUBLING = 64 };

int64_t round_to_power_of_two(int64_t count)
{
    int64_t power = 1;
    while (power < count)
        power *= 2;
    return power;
}

int64_t round_to_bucket(int64_t count)
{
    if (count <= LARGEST_EXACT_COUNT)
        return count;
    int64_t step = round_to_power_of_two(count / 2) / BUCKETS_PER_DOUBLING;
    step = step > FINEST_BUCKET ? step : FINEST_BUCKET;
    return (count + step - 1) / step * step;
}

static void close_queue(void *resource)
{
    Queue *queue = resource;
    queue->device->release(queue->device->state, queue->staged_on_device);
}

Status queue_open(Queue *queue, Arena *arena, const Device *device, Profile *profile, Error *err)
{
    *queue = (Queue){.arena = arena, .device = device, .profile = profile, .round = 1};
    queue->staged = arena_try_alloc(arena, STAGE_BYTES);
    if (!queue->staged)
        return fail(err, OUT_OF_MEMORY, "out of memory");
    TRY(device->allocate(device->state, STAGE_BYTES, (void **)&queue->staged_on_device, err));
    arena_defer(arena, close_queue, queue);
    return OK;
}

void queue_reset(Queue *queue)
{
    queue->launches.count = 0;
    queue->staged_bytes = queue->sent_bytes = 0;
    queue->round++;
}

Status queue_make_room(Queue *queue, Error *err)
{
    /* Tuning needs the weights of many layers in one list. */
    if (queue->device_is_idle && queue->submission != SUBMIT_TUNING && queue->launches.count >= HEAD_START)
        TRY(queue_submit(queue, err));
    if (queue->staged_bytes < STAGE_BYTES / 2 && queue->launches.count < MOST_LAUNCHES)
        return OK;
    TRY(queue_submit(queue, err));
    queue_reset(queue);
    return OK;
}

void *queue_add(Queue *queue, KernelDescriptor kernel)
{
    VECTOR_PUSH(queue->arena, queue->launches, (Launch){0});
    Launch *launch = memset(&queue->launches.items[queue->launches.count - 1], 0, sizeof *launch);
    launch->kernel = kernel;
    launch->node = queue->node ? node_label(queue->node) : "";
    launch->op_type = queue->node ? queue->node->op_type : "Session";
    return launch->arguments;
}

bool queue_can_stage(const Queue *queue, size_t bytes)
{
    return bytes <= LARGEST_STAGED && queue->staged_bytes + bytes <= STAGE_FOR_DATA;
}

Status queue_stage(Queue *queue, const void *data, size_t bytes, void **address, Error *err)
{
    /* Room in powers of two keeps later data at its address while this grows. */
    size_t room = (size_t)round_to_power_of_two(bytes > STAGE_ALIGNMENT ? (int64_t)bytes : STAGE_ALIGNMENT);
    if (room > STAGE_BYTES - queue->staged_bytes)
        return fail(err, UNSUPPORTED, "takes more launches than one segment holds");
    memcpy(queue->staged + queue->staged_bytes, data, bytes);
    *address = queue->staged_on_device + queue->staged_bytes;
    queue->staged_bytes += room;
    return OK;
}

static const char *kernel_name(Arena *arena, const Launch *launch)
{
    const ChosenAttention *attention = LAUNCH_ARGUMENTS(launch, attention);
    return attention ? sdpa_kernel_name(attention->kernel) : arena_strdup(arena, launch->kernel.name);
}

static Status submit_timed(Queue *queue, size_t count, Error *err)
{
    float *microseconds = NEW_ARRAY(queue->profile->arena, float, count);
    profile_planning(queue->profile);
    TRY(queue->device->submit(queue->device->state, queue->launches.items, count, SUBMIT_PROMPTLY, microseconds, err));
    for (size_t i = 0; i < count; i++) {
        const Launch *launch = &queue->launches.items[i];
        profile_device(queue->profile, launch->node, launch->op_type, kernel_name(queue->profile->arena, launch),
                       microseconds[i]);
    }
    profile_host(queue->profile, NULL, "timing");
    return OK;
}

Status queue_submit(Queue *queue, Error *err)
{
    const Device *device = queue->device;
    size_t sent = queue->sent_bytes, count = queue->launches.count;
    queue->sent_bytes = queue->staged_bytes;
    queue->launches.count = 0;
    if (queue->staged_bytes > sent)
        TRY(device->upload(device->state, queue->staged_on_device + sent, queue->staged + sent,
                           queue->staged_bytes - sent, err));
    if (count == 0)
        return OK;
    queue->device_is_idle = false;
    Submission submission = queue->is_unlikely_to_repeat && !queue->submission ? SUBMIT_ONCE : queue->submission;
    return queue->profile ? submit_timed(queue, count, err)
                          : device->submit(device->state, queue->launches.items, count, submission, NULL, err);
}
