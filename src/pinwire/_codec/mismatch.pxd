from pinwire._codec.scatter_plan cimport Landing
from pinwire._codec.header cimport Leaf

cdef object error_for(Landing landing, object target, object value, bint kept)

cdef str explain(Landing landing, object target, object value)

cdef str describe(Leaf* leaf)
