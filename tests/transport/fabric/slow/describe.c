/* Spells out the arguments of fi_mr_regattr. */
#include <rdma/fi_domain.h>
#include <stdio.h>

_Static_assert(FI_MAJOR_VERSION >= 2, "these must be the 2.x headers");

const char *describe(const struct fi_mr_attr *attr, uint64_t flags) {
    static char text[256];
    static const char *const kinds[] = {[FI_HMEM_SYSTEM] = "system", [FI_HMEM_CUDA] = "cuda",
                                        [FI_HMEM_ROCR] = "rocr", [FI_HMEM_NEURON] = "neuron"};
    int used;
    if (attr->iov_count != 1 || (flags && flags != FI_MR_DMABUF))
        return "a wrong count or flag";
    if (flags)
        used = sprintf(text, "dmabuf %d %lu %zu %p", attr->dmabuf->fd, attr->dmabuf->offset,
                       attr->dmabuf->len, attr->dmabuf->base_addr);
    else
        used = sprintf(text, "iovec %p %zu", attr->mr_iov->iov_base, attr->mr_iov->iov_len);
    int rest = attr->offset || attr->context || attr->auth_key_size || attr->auth_key ||
               attr->hmem_data || attr->page_size || attr->base_mr || attr->sub_mr_cnt;
    sprintf(text + used, ", %s, %s %d, rest %d",
            attr->access == FI_REMOTE_READ ? "remote-read" : attr->access == FI_READ ? "read" : "?",
            kinds[attr->iface],
            attr->iface == FI_HMEM_NEURON ? attr->device.neuron : attr->device.cuda, rest);
    return text;
}
