from pinwire._devices.engine cimport Engine, Outcome, Rows
from pinwire._devices.neuron.driver cimport Batch, BatchOp, Driver

cdef enum:
    MAX_BATCH = 1024

cdef class NeuronEngine(Engine):
    cdef Driver driver
    # The copies that wait for a batch, all in one direction, in pinwire's form and in libnrt's.
    cdef int listed, tensors, direction
    cdef Rows runs[MAX_BATCH]
    cdef BatchOp ops[MAX_BATCH]
    cdef Batch batches[MAX_BATCH]

    cdef Outcome add(self, Rows run, int direction) noexcept nogil
