"""This processor's registers, and the writing of LLVM's portable vector instructions for them."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from glassformer.decode.fast.kernels.language import BF16, FP16
from glassformer.decode.fast.native import IS_X86, has_feature, reads_fp16

LANES = 16 if has_feature("avx512bw") else 8 if has_feature("avx2") else 4  # floats a register
HAS_32_REGISTERS = has_feature("avx512bw") or not IS_X86
READS_FP16 = reads_fp16()
LINE = 64  # bytes in a line of the caches

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
FLOAT = ir.FloatType()
FLOATS, INTS = ir.VectorType(FLOAT, LANES), ir.VectorType(I32, LANES)


class Vectors:
    """Emits vector instructions."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def variable(self, kind: Any) -> Any:
        return cgutils.alloca_once_value(self.builder, kind(None))

    def rows(self, start: Any, stride: Any, count: int) -> list[Any]:
        return [self.builder.gep(start, [self.builder.mul(stride, I64(i))]) for i in range(count)]

    def load(self, row: Any, index: Any, count: int, mask: Any = None) -> Any:
        kind = ir.VectorType(row.type.pointee, count)
        pointer = self._pointer(row, index, kind)
        if mask is None:
            return self.builder.load(pointer, align=1)
        name = f"masked.load.v{count}{kind.element.intrinsic_name}.p0"
        return self.call(name, kind, pointer, I32(1), mask, kind(None))

    def widened(self, vector: Any, stored: Any) -> Any:
        """16-bit floats as float32, which is exact. Anything else stays as it is."""
        builder = self.builder
        if stored == BF16:  # it is the upper half of a float32
            return builder.bitcast(builder.shl(builder.zext(vector, INTS), INTS(16)), FLOATS)
        if stored == FP16:
            halves = builder.bitcast(vector, ir.VectorType(ir.HalfType(), LANES))
            return builder.fpext(halves, FLOATS)
        return vector

    def store(self, row: Any, index: Any, vector: Any) -> None:
        self.builder.store(vector, self._pointer(row, index, vector.type), align=1)

    def prefetch(self, row: Any, index: Any) -> None:
        pointer = self._pointer(row, index, I8)
        self.call("prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))

    def spread(self, scalar: Any, count: int = LANES) -> Any:
        empty = ir.VectorType(scalar.type, count)(None)
        return self.shuffle(self.builder.insert_element(empty, scalar, I32(0)), [0] * count)

    def first_lanes(self, count: Any) -> Any:
        limit = self.spread(self.builder.trunc(count, I32))
        return self.builder.icmp_signed("<", INTS(list(range(LANES))), limit)

    def add_product(self, variable: Any, a: Any, b: Any) -> None:
        total = self.call(f"fmuladd.v{LANES}f32", FLOATS, a, b, self.builder.load(variable))
        self.builder.store(total, variable)

    def opaque(self, vector: Any) -> Any:
        """The same, unknown to LLVM, which would reorder whole-number sums until they spill."""
        if not IS_X86:
            return vector
        return self.builder.asm(
            ir.FunctionType(vector.type, [vector.type]), "", "=v,0", [vector], False
        )

    def sum_each(self, vectors: list[Any]) -> list[Any]:
        """The sum of each vector's lanes, packed LANES to a vector."""
        evens, odds, add = range(0, 2 * LANES, 2), range(1, 2 * LANES, 2), self.builder.fadd
        for _ in range(LANES.bit_length() - 1):  # each round adds neighbours, two vectors at once
            pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
            vectors = [add(self.shuffle(a, evens, b), self.shuffle(a, odds, b)) for a, b in pairs]
        return vectors

    def pick(self, vectors: list[Any], lanes: range) -> Any:
        """A run of lanes, counted through all the vectors, that spans at most two of them."""
        first, last = lanes[0] // LANES, lanes[-1] // LANES
        return self.shuffle(vectors[first], [i - first * LANES for i in lanes], vectors[last])

    def shuffle(self, a: Any, lanes: Any, b: Any = None) -> Any:
        order = ir.VectorType(I32, len(lanes))(list(lanes))
        return self.builder.shuffle_vector(a, a if b is None else b, order)

    def _pointer(self, row: Any, index: Any, kind: Any) -> Any:
        return self.builder.bitcast(self.builder.gep(row, [index]), kind.as_pointer())

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, f"llvm.{name}")
        return self.builder.call(function, arguments)
