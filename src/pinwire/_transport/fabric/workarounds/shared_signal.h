#pragma once
#include <dlfcn.h>
#include <elf.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

/* Replaces a function that a loaded library imports, for that library alone. `inside` is any
 * address in the library. Returns false if no import was changed. */
static int pw_redirect(void *inside, const char *name, void *replacement) {
    Dl_info found;
    if (sizeof(void *) != 8 || !dladdr(inside, &found))
        return 0;
    Elf64_Addr base = (Elf64_Addr)found.dli_fbase, page = getpagesize();
    Elf64_Addr sealed = 0, sealed_end = 0, tags[DT_NUM] = {0};
    Elf64_Ehdr *header = found.dli_fbase;
    Elf64_Phdr *segments = (Elf64_Phdr *)(base + header->e_phoff);
    for (Elf64_Phdr *segment = segments; segment < segments + header->e_phnum; segment++) {
        if (segment->p_type == PT_LOAD && !segment->p_offset && segment->p_vaddr)
            return 0; /* a prelinked library's addresses do not count from `base` */
        if (segment->p_type == PT_GNU_RELRO) { /* the loader has made these pages read-only */
            sealed = (base + segment->p_vaddr) & -page;
            sealed_end = (base + segment->p_vaddr + segment->p_memsz) & -page;
        }
        if (segment->p_type == PT_DYNAMIC)
            for (Elf64_Dyn *entry = (Elf64_Dyn *)(base + segment->p_vaddr); entry->d_tag; entry++)
                if ((Elf64_Xword)entry->d_tag < DT_NUM)
                    tags[entry->d_tag] = entry->d_un.d_val;
    }
    /* glibc has added `base` to these addresses, and musl has not. */
#define PW_TABLE(tag) (void *)(tags[tag] < base ? tags[tag] + base : tags[tag])
    Elf64_Sym *symbols = PW_TABLE(DT_SYMTAB);
    const char *names = PW_TABLE(DT_STRTAB);
    Elf64_Rela *tables[] = {PW_TABLE(DT_JMPREL), PW_TABLE(DT_RELA)};
#undef PW_TABLE
    size_t sizes[] = {tags[DT_PLTREL] == DT_RELA ? tags[DT_PLTRELSZ] : 0, tags[DT_RELASZ]};
    int is_changed = 0;
    for (int table = 0; table < 2; table++)
        for (size_t index = 0; index < sizes[table] / sizeof(Elf64_Rela); index++) {
            Elf64_Rela *import = tables[table] + index;
            if (strcmp(names + symbols[ELF64_R_SYM(import->r_info)].st_name, name))
                continue;
            Elf64_Addr slot = base + import->r_offset;
            int is_sealed = sealed <= slot && slot < sealed_end;
            if (is_sealed && mprotect((void *)(slot & -page), page, PROT_READ | PROT_WRITE))
                return 0;
            *(void **)slot = replacement;
            if (is_sealed)
                mprotect((void *)(slot & -page), page, PROT_READ);
            is_changed = 1;
        }
    return is_changed;
}

static int pw_shared_pair[2] = {-1, -1};
static __thread int pw_is_sharing;

static int pw_socketpair(int family, int type, int protocol, int pair[2]) {
    if (!pw_is_sharing)
        return socketpair(family, type, protocol, pair);
    if (pw_shared_pair[0] < 0) {
        if (socketpair(family, type | SOCK_CLOEXEC, protocol, pair))
            return -1;
        memcpy(pw_shared_pair, pair, sizeof pw_shared_pair);
    }
    memcpy(pair, pw_shared_pair, sizeof pw_shared_pair);
    return 0;
}

static int pw_close(int fd) {
    return fd >= 0 && (fd == pw_shared_pair[0] || fd == pw_shared_pair[1]) ? 0 : close(fd);
}
