/* Reads the offsets and sizes of a kernel's parameters from a cubin, which has a section of attributes for each kernel. */
#include <elf.h>

#include "fake.h"

typedef struct { uint8_t format, kind; uint16_t size; } Attribute; /* `size` bytes follow if the format is SIZED */
typedef struct { uint32_t index; uint16_t ordinal, offset; uint32_t bits; } ParameterInfo;
enum { SIZED = 4, KPARAM_INFO = 0x17, KPARAM_INFO_V2 = 0x45 };
static const char SECTION_PREFIX[] = ".nv.info.";

static const Parameter *read_attributes(const char *at, size_t size) {
    Parameter *layout = calloc(size / sizeof(ParameterInfo) + 1, sizeof *layout);
    for (const char *end = at + size; at < end;) {
        const Attribute *attribute = (const Attribute *)at;
        const ParameterInfo *info = (const ParameterInfo *)(attribute + 1);
        if (attribute->kind == KPARAM_INFO) layout[info->ordinal] = (Parameter){info->offset, info->bits >> 18};
        if (attribute->kind == KPARAM_INFO_V2) layout[info->ordinal] = (Parameter){info->offset, info->bits & 0xFFFF};
        at += sizeof *attribute + (attribute->format == SIZED ? attribute->size : 0);
    }
    return layout;
}

const Parameter *fake_layout_in_image(const char *image, const char *kernel) {
    const Elf64_Ehdr *header = (const Elf64_Ehdr *)image;
    const Elf64_Shdr *sections = (const Elf64_Shdr *)(image + header->e_shoff);
    for (int i = 0; i < header->e_shnum; i++) {
        const char *name = image + sections[header->e_shstrndx].sh_offset + sections[i].sh_name;
        if (!strncmp(name, SECTION_PREFIX, strlen(SECTION_PREFIX)) && !strcmp(name + strlen(SECTION_PREFIX), kernel))
            return read_attributes(image + sections[i].sh_offset, sections[i].sh_size);
    }
    return NULL;
}
