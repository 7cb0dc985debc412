from pinwire._codec.landing cimport Landing
from pinwire._codec.table cimport Leaf

cdef str explain(Landing landing, object target, object value)

cdef str describe(Leaf* leaf)
