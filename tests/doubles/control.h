/* What tests use to watch and steer a double. Each double is linked with its own copy. */
#pragma once

/* Counts a call. Returns the status to fail with, if one was injected, and otherwise 0. */
int double_enter(const char *call);
/* Changes a gauge: "allocations", "bytes", "pins", "mappings", "descriptors", "contexts"... */
void double_add(const char *gauge, long change);
/* Reports undefined behaviour on stderr, and counts it in the gauge "violations". */
void double_violation(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* A switch, which is the variable DOUBLE_<name>. */
long double_switch(const char *name, long otherwise);

/* For tests. `name` is a call, a gauge, or "calls" for all calls together. */
long double_count(const char *name);
/* Makes the nth call from now, counted from 1, fail. A NULL name counts calls of every name. */
void double_fail(const char *call, long nth, int status);
/* The call that the last `double_fail` hit, or NULL if it has not hit yet. */
const char *double_failed(void);
