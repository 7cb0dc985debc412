from pinwire._codec.scatter_plan cimport ScatterPlan

cdef object error_for(ScatterPlan plan, object target, object value, bint kept)
