#include "graph/table.h"

#include <string.h>

enum { FIRST_BUCKET_COUNT = 32 };

struct TableEntry {
    TableEntry *next;
    void *value;
    uint32_t hash, size;
    unsigned char key[];
};

static uint64_t mix(uint64_t hash, uint64_t word)
{
    const uint64_t golden_ratio = 0x9e3779b97f4a7c15;
    hash = (hash ^ word) * golden_ratio;
    return hash ^ (hash >> 32);
}

uint64_t hash_bytes(const void *bytes, size_t size)
{
    const unsigned char *at = bytes;
    uint64_t hash = size, word;
    for (; size >= sizeof word; size -= sizeof word, at += sizeof word) {
        memcpy(&word, at, sizeof word);
        hash = mix(hash, word);
    }
    for (word = 0; size; size--)
        word = word << 8 | *at++;
    return mix(mix(hash, word), 0);
}

static TableEntry *find(const Table *table, const void *key, size_t size, uint32_t hash)
{
    TableEntry *entry = table->count ? table->buckets[hash & (table->bucket_count - 1)] : NULL;
    while (entry && (entry->hash != hash || entry->size != size || memcmp(entry->key, key, size) != 0))
        entry = entry->next;
    return entry;
}

static void link_entry(TableEntry **buckets, size_t bucket_count, TableEntry *entry)
{
    TableEntry **bucket = &buckets[entry->hash & (bucket_count - 1)];
    entry->next = *bucket;
    *bucket = entry;
}

static void grow(Table *table)
{
    size_t bucket_count = table->bucket_count ? 2 * table->bucket_count : FIRST_BUCKET_COUNT;
    TableEntry **buckets = NEW_ARRAY(table->arena, TableEntry *, bucket_count);
    for (size_t i = 0; i < table->bucket_count; i++) {
        for (TableEntry *entry = table->buckets[i], *next; entry; entry = next) {
            next = entry->next;
            link_entry(buckets, bucket_count, entry);
        }
    }
    table->buckets = buckets;
    table->bucket_count = bucket_count;
}

void *table_get(const Table *table, const void *key, size_t size)
{
    const TableEntry *entry = find(table, key, size, (uint32_t)hash_bytes(key, size));
    return entry ? entry->value : NULL;
}

void **table_slot(Table *table, const void *key, size_t size)
{
    uint32_t hash = (uint32_t)hash_bytes(key, size);
    TableEntry *entry = find(table, key, size, hash);
    if (entry)
        return &entry->value;
    if (table->count == table->bucket_count)
        grow(table);
    entry = arena_alloc(table->arena, 1, sizeof *entry + size);
    entry->hash = hash;
    entry->size = (uint32_t)size;
    memcpy(entry->key, key, size);
    link_entry(table->buckets, table->bucket_count, entry);
    table->count++;
    return &entry->value;
}

void *table_get_text(const Table *table, const char *key)
{
    return table_get(table, key, strlen(key));
}

void **table_slot_text(Table *table, const char *key)
{
    return table_slot(table, key, strlen(key));
}

void *table_get_pointer(const Table *table, const void *key)
{
    return table_get(table, &key, sizeof key);
}

void **table_slot_pointer(Table *table, const void *key)
{
    return table_slot(table, &key, sizeof key);
}
