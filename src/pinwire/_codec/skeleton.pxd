# A skeleton is one flat MessagePack list: the structure's values in the order of a walk, and
# last a byte string of these steps, one for each node. Each says how many values it takes.

cdef enum:
    VALUE      # 1: None, bool, int, float or str
    ARRAY      # 1: the number of its entry in the table
    LIST       # 1: the length; the items follow
    TUPLE
    DICT       # 1: the length; keys and values follow in turn
    ORDERED    # as DICT, and then one more node: its `_metadata`, or None
    COMPLEX    # 2
    LONG_INT   # 1: its bytes, little-endian and signed
    RAW_STR    # 1: its UTF-8, lone surrogates included
    STRINGS    # 0: a NumPy array of StringDType; a tuple that describes it follows
    PICKLE     # 0: the next value of the pickle stream
    NAMED      # 0: an active message; the name and the object follow
    REGISTERED # 1: the name of its class; the flattened value follows
    STANDARD   # as REGISTERED, for a class of standard.py
    WEAK       # 1: as ARRAY, for a weakly typed one of JAX
    STREAM     # 1: the pickle stream, as pickling.py describes it. It is the last step, if any


cdef inline bint has_exactly(object value, frozenset keys) except -1:
    # Whether the value is a dict with these keys and no others.
    if type(value) is not dict or len(<dict>value) != len(keys):
        return False
    for key in <dict>value:
        if key not in keys:
            return False
    return True
