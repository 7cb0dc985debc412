# A skeleton is one flat MessagePack list. It holds the structure's values in the order of a walk,
# and last a byte string with one of these steps for each node. The number in a step's comment is
# how many values of the list the step takes.

cdef enum:
    VALUE      # 1: None, bool, int, float or str
    ARRAY      # 1: the number of its entry in the header
    LIST       # 1: the length; the items follow
    TUPLE
    DICT       # 1: the length; keys and values follow in turn
    ORDERED    # as DICT, and then one more node: its `_metadata`, or None
    COMPLEX    # 2: the real and the imaginary part
    LONG_INT   # 1: its bytes, little-endian and signed
    RAW_STR    # 1: its UTF-8, lone surrogates included
    STRINGS    # 0: a NumPy array of StringDType; a tuple that describes it follows
    PICKLE     # 0: the next value of the pickle stream
    NAMED      # 0: an active message; the name and the object follow
    REGISTERED # 1: the name of its class; the flattened value follows
    STANDARD   # as REGISTERED, for a class of values/standard.py
    WEAK       # 1: as ARRAY, for a weakly typed JAX array
    STREAM     # 1: the pickle stream (see values/pickling.py); if present, it is the last step
    ATTACHED   # 1: how many of the message's descriptors it takes; its state follows


cdef inline bint has_exactly(object value, frozenset keys) except -1:
    # Returns whether the value is a dict with these keys and no others.
    if type(value) is not dict or len(<dict>value) != len(keys):
        return False
    for key in <dict>value:
        if key not in keys:
            return False
    return True
