/* What another user of libfabric in the process can see of its settings. See neighbour.py. */
#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(call)                                                                                \
    for (int code = call; code; exit(1))                                                           \
    fprintf(stderr, "%s returned %d\n", #call, code)

static struct fi_info *find(const char *provider, enum fi_ep_type type) {
    struct fi_info *hints = fi_allocinfo(), *found;
    hints->fabric_attr->prov_name = strdup(provider);
    hints->ep_attr->type = type;
    hints->caps = FI_MSG;
    hints->addr_format = FI_SOCKADDR_IN;
    hints->mode = FI_CONTEXT | FI_RX_CQ_DATA;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    CHECK(fi_getinfo(FI_VERSION(1, 17), NULL, NULL, 0, hints, &found));
    return found;
}

/* Whether two registrations of one buffer are the same one. */
int caches_registrations(const char *provider) {
    struct fi_info *info = find(provider, FI_EP_MSG);
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_mr *first, *second;
    void *buffer = calloc(1, 1 << 20);
    CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
    CHECK(fi_domain(fabric, info, &domain, NULL));
    CHECK(fi_mr_reg(domain, buffer, 4096, FI_SEND, 0, 1, 0, &first, NULL));
    CHECK(fi_mr_reg(domain, buffer, 4096, FI_SEND, 0, 2, 0, &second, NULL));
    return first == second;
}
