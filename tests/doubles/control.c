#include "control.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static pthread_mutex_t guard = PTHREAD_MUTEX_INITIALIZER;
static struct {
    char name[64];
    long value;
} counters[256];
static char failing[64];
static long countdown;
static int failure;
static const char *failed;

static void lock(void) { pthread_mutex_lock(&guard); }
static void unlock(void) { pthread_mutex_unlock(&guard); }
__attribute__((constructor)) static void prepare(void) { pthread_atfork(lock, unlock, unlock); }

static long *counter(const char *name) {
    int index = 0;
    while (counters[index].name[0] && strcmp(counters[index].name, name))
        if (++index == 256)
            abort();
    if (!counters[index].name[0])
        snprintf(counters[index].name, sizeof counters[index].name, "%s", name);
    return &counters[index].value;
}

int double_enter(const char *call) {
    int status = 0;
    lock();
    ++*counter("calls");
    ++*counter(call);
    if (countdown && (!failing[0] || !strcmp(failing, call)) && !--countdown) {
        status = failure;
        failed = call;
    }
    unlock();
    return status;
}

void double_add(const char *gauge, long change) {
    lock();
    *counter(gauge) += change;
    unlock();
}

void double_violation(const char *format, ...) {
    char text[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "undefined behaviour: %s\n", text);
    double_add("violations", 1);
}

long double_switch(const char *name, long otherwise) {
    char variable[64];
    snprintf(variable, sizeof variable, "DOUBLE_%s", name);
    const char *text = getenv(variable);
    return text ? strtol(text, NULL, 0) : otherwise;
}

long double_count(const char *name) {
    lock();
    long value = *counter(name);
    unlock();
    return value;
}

void double_fail(const char *call, long nth, int status) {
    lock();
    snprintf(failing, sizeof failing, "%s", call ? call : "");
    countdown = nth;
    failure = status;
    failed = NULL;
    unlock();
}

const char *double_failed(void) { return failed; }
