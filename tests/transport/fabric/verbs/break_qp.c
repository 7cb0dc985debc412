/* Lets a test put a queue pair in the error state, as a card does when its retries run out. */
#define _GNU_SOURCE
#include <dlfcn.h>

/* Of libibverbs' ABI. A struct ibv_qp_attr starts with the state. */
enum { IBV_QP_STATE = 1, IBV_QPS_RTS = 3, IBV_QPS_ERR = 6 };
struct ibv_qp;
struct ibv_qp_attr {
    int qp_state;
    char rest[256];
};

static struct ibv_qp *connected[64];
static int count;

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask) {
    void *library = dlopen("libibverbs.so.1", RTLD_NOW);
    __typeof__(ibv_modify_qp) *real = dlvsym(library, "ibv_modify_qp", "IBVERBS_1.1");
    if (mask & IBV_QP_STATE && attr->qp_state == IBV_QPS_RTS && count < 64)
        connected[count++] = qp;
    return real(qp, attr, mask);
}

/* The queue pairs are numbered from 0, in the order in which they connected. */
int break_qp(int number) {
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_ERR};
    return number < count ? ibv_modify_qp(connected[number], &attr, IBV_QP_STATE) : -1;
}
