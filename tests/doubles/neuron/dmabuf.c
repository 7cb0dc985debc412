/* dma-buf export. A memfd stands in, with the range's first bytes as they were at the export.
   The caller closes it with close(), so no gauge can count these. */
#define _GNU_SOURCE
#include <sys/mman.h>
#include <unistd.h>

#include "double.h"

#if DMABUF_FORMS
enum { SHOWN = 16384, LEAD = 8192 };

static int export(const char *call, uint64_t address, uint64_t size, int *fd, uint64_t *offset) {
    int status = enter(call);
    if (status || (status = double_switch("DMABUF_STATUS", SUCCESS)))
        return leave(status);
    Tensor *tensor = tensor_at(address, size);
    if (!size || !tensor || tensor->core < 0 || (!offset && address != tensor->address))
        return leave(INVALID);
    uint64_t inner = address - tensor->address, start = offset ? LEAD + inner : 0;
    unsigned char shown[SHOWN];
    size_t count = size < SHOWN ? size : SHOWN;
    scramble(shown, tensor->bytes + inner, count);
    int made = memfd_create("nrt-dmabuf", 0);
    if (made < 0 || ftruncate(made, start + size) || pwrite(made, shown, count, start) < 0) {
        close(made);
        return leave(RESOURCE);
    }
    *fd = made;
    if (offset)
        *offset = start;
    return leave(SUCCESS);
}

int nrt_get_dmabuf_fd(uint64_t address, uint64_t size, int *fd) {
    return export(__func__, address, size, fd, NULL);
}
#endif

#if DMABUF_FORMS > 1
int nrt_get_dmabuf_fd_v2(uint64_t address, uint64_t size, int *fd, uint64_t *offset) {
    return export(__func__, address, size, fd, offset);
}
#endif
