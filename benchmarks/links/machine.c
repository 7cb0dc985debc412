/* What the machine allows, with no library in the way. */
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>

/* Two processes take turns to add one to a word that starts at zero. */
void bounce(_Atomic uint64_t *word, uint64_t rank, uint64_t count)
{
    for (uint64_t turn = rank; turn < 2 * count; turn += 2) {
        while (atomic_load_explicit(word, memory_order_acquire) != turn) {
        }
        atomic_store_explicit(word, turn + 1, memory_order_release);
    }
}

void copy(void *target, const void *source, size_t size, uint64_t count)
{
    while (count--) {
        memcpy(target, source, size);
        __asm__ volatile("" ::: "memory"); /* or the compiler keeps only one copy */
    }
}
