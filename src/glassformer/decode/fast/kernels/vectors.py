"""This processor's registers, and the writing of LLVM's portable vector instructions for them."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from glassformer.decode.fast.kernels.language import BF16, FP16
from glassformer.decode.fast.native import IS_X86, has_feature, reads_fp16

LANES = 16 if has_feature("avx512bw") else 8 if has_feature("avx2") else 4  # floats a register
HAS_32_REGISTERS = has_feature("avx512bw") or not IS_X86
READS_FP16 = reads_fp16()

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
FLOAT = ir.FloatType()
FLOATS, INTS = ir.VectorType(FLOAT, LANES), ir.VectorType(I32, LANES)


class Vectors:
    """Emits vector instructions."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def variable(self, value: Any) -> Any:
        return cgutils.alloca_once_value(self.builder, value)

    def rows(self, start: Any, stride: Any, count: int, n_real: Any = None) -> list[Any]:
        """Past `n_real` rows, the last of them is repeated."""
        builder, numbers = self.builder, list(map(I64, range(count)))
        if n_real is not None:
            last = builder.sub(n_real, I64(1))
            numbers = [self.call("smin.i64", I64, number, last) for number in numbers]
        return [builder.gep(start, [builder.mul(stride, number)]) for number in numbers]

    @contextmanager
    def loop(self, start: Any, end: Any, step: int) -> Iterator[Any]:
        with cgutils.for_range_slice(self.builder, start, end, I64(step)) as (index, _):
            yield index

    def along(self, n: Any) -> Iterator[tuple[Any, Any]]:
        """An index and a mask: first in a loop over whole registers, and then for any rest."""
        builder = self.builder
        whole = builder.and_(n, I64(-LANES))
        with self.loop(I64(0), whole, LANES) as index:
            yield index, None
        with builder.if_then(builder.icmp_signed("<", whole, n), likely=False):
            yield whole, self.first_lanes(builder.sub(n, whole))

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

    def store(self, row: Any, index: Any, vector: Any, mask: Any = None) -> None:
        pointer = self._pointer(row, index, vector.type)
        if mask is None:
            self.builder.store(vector, pointer, align=1)
        else:
            self.call(f"masked.store.v{LANES}f32.p0", ir.VoidType(), vector, pointer, I32(1), mask)

    def prefetch(self, row: Any, index: Any, is_soon: bool = True) -> None:
        """Into the nearest cache, or else the next."""
        pointer = self._pointer(row, index, I8)
        self.call("prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3 if is_soon else 2), I32(1))

    def spread(self, scalar: Any, count: int = LANES) -> Any:
        empty = ir.VectorType(scalar.type, count)(None)
        return self.shuffle(self.builder.insert_element(empty, scalar, I32(0)), [0] * count)

    def first_lanes(self, count: Any) -> Any:
        limit = self.spread(self.builder.trunc(count, I32))
        return self.builder.icmp_signed("<", INTS(list(range(LANES))), limit)

    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        return self.call(f"fmuladd.v{LANES}f32", FLOATS, a, b, c)

    def add_product(self, variable: Any, a: Any, b: Any) -> None:
        self.builder.store(self.multiply_add(a, b, self.builder.load(variable)), variable)

    def peaks(self, row: Any, n: Any) -> Any:
        """Each lane's largest value, passing over NaN."""
        builder, peaks = self.builder, self.variable(FLOATS(-inf))
        for k, mask in self.along(n):
            new, old = self.load(row, k, LANES, mask), builder.load(peaks)
            is_above = builder.fcmp_ordered(">", new, old)
            is_above = is_above if mask is None else builder.and_(is_above, mask)
            builder.store(builder.select(is_above, new, old), peaks)
        return builder.load(peaks)

    def pinned(self, vector: Any) -> Any:
        """The same, made just here. LLVM would reorder whole-number sums until registers spill."""
        kind = ir.FunctionType(vector.type, [vector.type])
        return self.builder.asm(kind, "", "=v,0", [vector], side_effect=True) if IS_X86 else vector

    def sum_each(self, vectors: list[Any]) -> list[Any]:
        """The sum of each vector's lanes, packed LANES to a vector."""
        for turn in range(LANES.bit_length() - 1):  # each adds neighbours, two vectors at once
            # Shuffles are quickest within 128 bits, so the first two turns stay there.
            size, span = (1, 4) if turn < 2 else (4, LANES)
            evens = [
                side + start + i
                for start in range(0, LANES, span)
                for side in (0, LANES)
                for i in range(span)
                if not i & size
            ]
            odds = [lane + size for lane in evens]
            pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
            halves = ((self.shuffle(a, evens, b), self.shuffle(a, odds, b)) for a, b in pairs)
            vectors = [self.builder.fadd(*each) for each in halves]
        return vectors

    def transposed(self, square: list[Any]) -> list[Any]:
        """Each round swaps one bit of the row's number with the same bit of the lane's."""
        for bit in (1 << n for n in range(LANES.bit_length() - 1)):
            square = [
                self.shuffle(
                    square[row & ~bit],
                    [lane & ~bit | row & bit | LANES * bool(lane & bit) for lane in range(LANES)],
                    square[row | bit],
                )
                for row in range(LANES)
            ]
        return square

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
