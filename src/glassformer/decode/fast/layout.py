"""The structures that Python fills in and the kernels read. Fields that are not set are zero."""

from ctypes import Structure, c_float, c_int64, c_void_p
from enum import IntEnum, auto


class OpKind(IntEnum):
    """What an op does. All but the last four work on one token at a time."""

    EMBED = auto()  # the row of `weight` for the token's id
    POSITION = auto()  # the row of `weight` for the token's position
    ADD = auto()
    MULTIPLY = auto()
    SCALE = auto()  # by `number`, and add `offset`
    CLAMP = auto()  # between `offset` and `number`
    RELU = auto()
    GELU = auto()
    GELU_TANH = auto()
    SILU = auto()
    SIGMOID = auto()
    TANH = auto()
    WEIGH = auto()  # multiply each run of `depth` channels by one number of y
    DIVIDE = auto()  # by y, which is one number
    SUM = auto()  # of runs of `width` channels
    SOFTMAX = auto()
    GATHER = auto()  # the channels whose numbers are in y
    CHOOSE = auto()  # the numbers of the experts that a token visits
    LAYER_NORM = auto()
    RMS_NORM = auto()
    ROTATE = auto()
    REMEMBER = auto()  # put keys or values in the cache
    LIKELIEST = auto()
    DISPATCH = auto()  # a row for each visit to an expert, sorted by expert
    COLLECT = auto()  # and back in the order of the tokens
    ATTEND = auto()
    LINEAR = auto()


class Format(IntEnum):
    """How an op's matrix is held. H is Hadamard's matrix, which mixes each run of channels."""

    FP32 = 0  # this and the next two are the model's own tensor, in `weight`
    BF16 = auto()
    FP16 = auto()
    PANELS = auto()  # a copy in `weight`, as float32 (panel, channel, row)
    INT8 = auto()  # weight[i, j] = H(codes[i] − 128)[j] · row_scales[i] · column_scales[j]
    INT4 = auto()  # likewise, with (codes[i, j] − 8) · run_scales[i, j // RUN] in the brackets


class Floats(c_void_p):
    """The address of an array of float32."""


class Codes(c_void_p):
    """The address of an array of int8."""


class Ints(c_void_p):
    """The address of an array of int64."""


class Buffers(c_void_p):
    """The address of an array of Floats."""


class Ops(c_void_p):
    """The address of an array of Op."""


class Tokens(c_void_p):
    """The address of an array of Token."""


class Jobs(c_void_p):
    """The address of a Job."""


class Op(Structure):
    _fields_ = (
        ("kind", c_int64),
        # Buffers, each (tokens, width). For a cache, the number of its first head instead.
        ("out", c_int64),
        ("x", c_int64),
        ("y", c_int64),
        ("z", c_int64),
        ("width", c_int64),  # of the output
        ("depth", c_int64),  # of the input, of a head, or of what a norm spans
        ("number", c_float),  # a factor, or a norm's ε
        ("offset", c_float),  # added to a product, or to a norm's gains
        ("weight", Floats),
        ("bias", Floats),
        ("format", c_int64),
        ("codes", Codes),
        ("run_scales", Codes),
        ("row_scales", Floats),
        ("column_scales", Floats),
        ("typical", Floats),  # is taken from the input before rounding. The bias has its product
        # Positions.
        ("pairs", c_int64),  # of a head's channels, that RoPE turns
        ("interleaved", c_int64),  # whether a pair's channels are neighbours
        ("n_short", c_int64),  # rows atop the table, which serve texts of up to this length
        # Attention.
        ("kv_heads", c_int64),
        ("window", c_int64),
        ("cross", c_int64),  # whether the keys are those of the source
        ("cap", c_float),
        ("sinks", Floats),
        ("buckets", Ints),  # the row of `bias` for a key at each distance, from −reach to reach
        ("reach", c_int64),
        # A mixture.
        ("n_experts", c_int64),
        ("visits", c_int64),  # of each token
        ("groups", c_int64),
        ("active_groups", c_int64),
        ("experts", c_int64),  # the address of an array of Op: each expert's own linear layer
    )


RUN = 32  # channels that are mixed together. Rows of codes are padded to whole runs.
# This many quantized rows lie side by side, so that each lane of a register sums one of them. Codes
# are (panel, run, bits, row, 4). In int4 a byte's low and high half hold channels that are 4 apart,
# and the scales are (panel, run, row).
PANEL = 32
LINE = 64  # bytes in a line of the caches
SPARE_ROWS = 3  # a tile may read this many rows past the end of a buffer
SPARE_FLOATS = 64  # and this many floats past the end of a cache


class Token(Structure):
    """A token may come from any sequence: it carries the cache slots of those that it sees."""

    _fields_ = (
        ("id", c_int64),
        ("position", c_int64),
        ("length", c_int64),  # of its text so far, which may go on after it
        ("slots", Ints),
        ("n_seen", c_int64),
        ("source_slots", Ints),
        ("n_source_seen", c_int64),
    )


class Job(Structure):
    """One pass of some tokens through a program."""

    _fields_ = (
        ("ops", Ops),
        ("stages", Ints),  # stage i is ops[stages[i] : stages[i + 1]]
        ("n_stages", c_int64),
        ("n_parts", c_int64),  # into which each stage is cut, for threads to share
        ("tokens", Tokens),
        ("n_tokens", c_int64),
        ("buffers", Buffers),
        ("cache", Floats),  # (heads of all layers, slots, E)
        ("head_size", c_int64),  # the floats that each head has there
        ("source_cache", Floats),
        ("source_head_size", c_int64),
        ("scratch", Floats),  # (n_parts, scratch_size)
        ("scratch_size", c_int64),
    )


QUERIES = 16  # that attend together
BLOCK_TOKENS = 128  # a linear layer works on this many at a time


def scratch_size(widest: int, most_keys: int) -> int:
    """Floats enough for one part of any stage, rounded up to whole cache lines."""
    for_linear = (BLOCK_TOKENS + PANEL) * (widest + RUN)
    for_attention = QUERIES * (2 * widest + most_keys + 3 * SPARE_FLOATS)
    return -(-max(for_linear, for_attention) // 16) * 16


# What threads share: three counts of the parts of all jobs so far, and the job in hand.
OPENED, CLAIMED, FINISHED, JOB_START, JOB = BOARD = range(5)
