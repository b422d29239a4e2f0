"""Sizes past which input is refused. docs/inputs.md states them for users."""

MAX_MODEL_BYTES = 2**31 - 1  # protobuf's own limit
MAX_TEXT_BYTES = 2**28
MAX_DATA_BYTES = 2**31
MAX_CERTIFICATE_BYTES = 2**31 - 1
MAX_CERTIFICATE_DIGITS = 2**15  # hexadecimal, of a numerator or a denominator
MAX_EXPORT_TERMS = 2**24
MAX_TENSOR_SIZE = 2**26
MAX_INLINED_CALLS = 2**14  # of a model's local functions
MAX_SUBGRAPH_DEPTH = 64  # functions within functions
MAX_UNROLLED_STEPS = 2**11  # of all loops and recurrent layers together
MAX_UNROLLED_WEIGHTS = 2**26  # of one recurrent layer: its weights times its steps
MAX_INDEX_CASES = 2**16  # positions that one index can pick, if it depends on the input
MAX_STEERING_CASES = 2**20  # of the whole values that decide a slice, a shape or a branch
MAX_SPELT_UNITS = 2**21  # of one product or Softmax, where it must be written out
MAX_SATURATING_PAIRS = 2**22  # of products, in one quantized layer
MAX_EXPONENT_OF_POWER = 64
MAX_CORRELATED_UNITS = 4096  # in a layer, for prune-correlation
MAX_NESTING = 5_000  # parentheses in a property
MAX_ALTERNATION = 100  # and within or within and ...
MAX_NETWORKS = 100  # in a query
MAX_DEGREE = 32  # of a polynomial in a property
MAX_DIGITS = 1_100  # of a number; enough to spell any float64 exactly
MAX_EXPONENT = 400
