from pinwire._codec.landing cimport Landing
from pinwire._codec.table cimport Leaf

cdef object error_for(Landing landing, object target, object value, bint kept)

cdef str explain(Landing landing, object target, object value)

cdef str describe(Leaf* leaf)
