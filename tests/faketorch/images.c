/* The offsets and sizes of a kernel's parameters, which a graph needs in order to keep a copy of the arguments.
 * Only the compiled kernel has them: a fatbin holds an ELF image for each architecture. */
#include "runtime.h"

/* Declared here because most machines have these two libraries, and few have their headers. */
size_t ZSTD_decompress(void *to, size_t room, const void *from, size_t size);
int LZ4_decompress_safe(const char *from, char *to, int size, int room);

typedef struct { uint32_t magic; uint16_t version, header_size; uint64_t size; } Fatbin;
typedef struct {
    uint16_t kind, version;
    uint32_t header_size;
    uint64_t size;
    uint32_t packed_size, unknown[2], architecture, name_offset, name_size;
    uint64_t flags, reserved, unpacked_size;
} Entry;

enum { ELF_ENTRY = 2, ARCHITECTURE = 90, PACKED_BY_LZ4 = 0x2000, PACKED_BY_ZSTD = 0x8000 };

static char *unpack(const Entry *entry) {
    const char *data = (const char *)entry + entry->header_size;
    if (!(entry->flags & (PACKED_BY_LZ4 | PACKED_BY_ZSTD))) return memcpy(malloc(entry->size), data, entry->size);
    char *image = malloc(entry->unpacked_size);
    if (entry->flags & PACKED_BY_ZSTD) ZSTD_decompress(image, entry->unpacked_size, data, entry->packed_size);
    else LZ4_decompress_safe(data, image, entry->packed_size, entry->unpacked_size);
    return image;
}

/* Returns null if the kernel was not compiled for the simulated GPU. */
const Parameter *layout_in(const char *fatbin, const char *kernel) {
    const Fatbin *header = (const Fatbin *)fatbin;
    const Parameter *layout = NULL;
    for (const char *at = fatbin + header->header_size, *end = at + header->size; at < end && !layout;) {
        const Entry *entry = (const Entry *)at;
        at += entry->header_size + entry->size;
        if (entry->kind != ELF_ENTRY || entry->architecture != ARCHITECTURE) continue;
        char *image = unpack(entry);
        layout = fake_layout_in_image(image, kernel);
        free(image);
    }
    return layout;
}
