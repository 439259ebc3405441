"""Rows of numbers, whose arithmetic writes LLVM's vector instructions in place of computing.

A row is lazy: nothing is written until it is summed or stored, and then all that it was made from
goes into one loop. Every number is a float32 on the way, whatever its tensor holds.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from llvmlite import ir

Code = Any  # one of LLVM's values

LANES = 16
I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
FLOAT = ir.FloatType()
FLOATS, INTS = ir.VectorType(FLOAT, LANES), ir.VectorType(I32, LANES)
ELEMENTS = {torch.float32: FLOAT, torch.bfloat16: I16, torch.bool: I8, torch.int64: I64}
_TAYLOR = [math.log(2) ** n / math.factorial(n) for n in range(6)]  # of 2ˣ


class Builder(ir.IRBuilder):
    def spread(self, scalar: Code) -> Code:
        empty = ir.VectorType(scalar.type, LANES)(None)
        return self.shuffle_vector(self.insert_element(empty, scalar, I32(0)), empty, INTS(None))

    def intrinsic(self, name: str, result: Any, *arguments: Code) -> Code:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.call(self.module.declare_intrinsic(f"llvm.{name}", fnty=kind), arguments)

    def loop(
        self, start: Code, end: Code, step: int, body: Callable[[Code, Code], Code], first: Code
    ) -> Code:
        """`body` takes the index, and what it returned in the turn before."""
        before, (test, turn, after) = self.block, [self.append_basic_block() for _ in range(3)]
        self.branch(test)
        self.position_at_end(test)
        index, carried = self.phi(start.type), self.phi(first.type)
        self.cbranch(self.icmp_signed("<", index, end), turn, after)
        self.position_at_end(turn)
        later = body(index, carried) or carried, self.add(index, start.type(step))
        for variable, *values in zip((carried, index), (first, start), later, strict=True):
            variable.add_incoming(values[0], before)
            variable.add_incoming(values[1], self.block)
        self.branch(test)
        self.position_at_end(after)
        return carried

    def widened(self, stored: Code) -> Code:
        if stored.type.element == I16:  # a bf16 is the upper half of a float32
            return self.bitcast(self.shl(self.zext(stored, INTS), INTS(16)), FLOATS)
        return stored if stored.type == FLOATS else self.sitofp(stored, FLOATS)

    def narrowed(self, numbers: Code, element: Any) -> Code:
        """To the nearest bf16, and at a tie to the even one."""
        if element == FLOAT:
            return numbers
        bits = self.bitcast(numbers, INTS)
        half = self.add(self.and_(self.lshr(bits, INTS(16)), INTS(1)), INTS(0x7FFF))
        return self.trunc(self.lshr(self.add(bits, half), INTS(16)), ir.VectorType(I16, LANES))


@dataclass
class Turn:
    """Of a loop along a row."""

    start: Code
    columns: Code
    inside: Code | None  # in a last, short turn, the lanes that are not past the row's end
    known: dict["Row", Code] = field(default_factory=dict)


@dataclass(eq=False)
class Row:
    """Without a width, it is one number, which stands for a whole row of itself."""

    builder: Builder
    width: Code | None
    emit: Callable[[Any], Code]

    def at(self, turn: Turn) -> Code:
        if self not in turn.known:
            turn.known[self] = self.emit(turn)
        return turn.known[self]

    def map(self, instruction: Callable[..., Code], *others: "Row | float") -> "Row":
        rows = [x if isinstance(x, Row) else number(self.builder, FLOATS(float(x))) for x in others]
        rows.insert(0, self)
        if width := next((row.width for row in rows if row.width), None):
            return Row(self.builder, width, lambda turn: instruction(*(x.at(turn) for x in rows)))
        return number(self.builder, instruction(*(row.emit(None) for row in rows)))

    def _arithmetic(self, name: str, other: "Row | float") -> "Row":
        return self.map(lambda a, b: getattr(self.builder, name)(a, b, flags=["contract"]), other)

    def _compare(self, sign: str, other: "Row | float") -> "Row":
        return self.map(lambda a, b: self.builder.fcmp_ordered(sign, a, b), other)

    def __add__(self, other: "Row | float") -> "Row":
        return self._arithmetic("fadd", other)

    def __sub__(self, other: "Row | float") -> "Row":
        return self._arithmetic("fsub", other)

    def __mul__(self, other: "Row | float") -> "Row":
        return self._arithmetic("fmul", other)

    def __lt__(self, other: "Row | float") -> "Row":
        return self._compare("<", other)

    def __gt__(self, other: "Row | float") -> "Row":
        return self._compare(">", other)

    def equals(self, other: "Row | float") -> "Row":
        return self._compare("==", other)

    def __rsub__(self, other: float) -> "Row":
        return self * -1 + other

    def reciprocal(self) -> "Row":
        return self.map(lambda x: self.builder.fdiv(FLOATS(1.0), x))

    def sqrt(self) -> "Row":
        return self.map(lambda x: self.builder.intrinsic(f"sqrt.v{LANES}f32", FLOATS, x))

    def where(self, condition: "Row", otherwise: "Row | float") -> "Row":
        return self.map(lambda a, c, b: self.builder.select(c, a, b), condition, otherwise)

    def clamp(self, low: float, high: float) -> "Row":
        """A NaN stays one."""
        select = self.builder.select
        return (self < low).map(select, low, (self > high).map(select, high, self))

    def exp(self) -> "Row":
        """2 to a whole power, which is written as a float's bits, times Taylor's series."""
        builder, power = self.builder, (self * math.log2(math.e)).clamp(-127, 127)
        magic = 1.5 * 2**23 + 127  # adding it rounds, and leaves the exponent in the last bits
        rounded = power + magic
        whole = rounded.map(
            lambda x: builder.bitcast(builder.shl(builder.bitcast(x, INTS), INTS(23)), FLOATS)
        )
        rest = power - (rounded - magic)
        series = number(builder, FLOATS(_TAYLOR[-1]))
        for coefficient in reversed(_TAYLOR[:-1]):
            series = series * rest + coefficient
        return whole * series

    def columns(self) -> "Row":
        """0, 1, 2, …"""
        return Row(self.builder, self.width, lambda turn: self.builder.sitofp(turn.columns, FLOATS))

    def length(self) -> "Row":
        return number(self.builder, self.builder.spread(self.builder.sitofp(self.width, FLOAT)))

    def sum(self) -> "Row":
        return self._reduce(self.builder.fadd, 0.0)

    def mean(self) -> "Row":
        return self.sum() * self.length().reciprocal()

    def max(self) -> "Row":
        """It passes over a NaN."""
        builder = self.builder
        return self._reduce(
            lambda a, b: builder.select(builder.fcmp_ordered(">", b, a), b, a), -math.inf
        )

    def _reduce(self, combine: Callable[[Code, Code], Code], neutral: float) -> "Row":
        builder = self.builder

        def include(turn: Turn, total: Code) -> Code:
            more = combine(total, self.at(turn))
            return builder.select(turn.inside, more, total) if turn.inside else more

        total = self.along(include, neutral)
        for bit in reversed(range(LANES.bit_length() - 1)):  # until each lane has all the others
            partners = INTS([lane ^ (1 << bit) for lane in range(LANES)])
            total = combine(total, builder.shuffle_vector(total, total, partners))
        return number(builder, total)

    def along(self, body: Callable[[Turn, Code], Code], first: float = 0.0) -> Code:
        builder, width = self.builder, self.width or I32(1)
        whole = builder.and_(width, I32(-LANES))

        def turn(is_short: bool, start: Code, carried: Code) -> Code:
            columns = builder.add(builder.spread(start), INTS(list(range(LANES))))
            inside = builder.icmp_signed("<", columns, builder.spread(width)) if is_short else None
            return body(Turn(start, columns, inside), carried)

        carried = builder.loop(I32(0), whole, LANES, partial(turn, False), FLOATS(first))
        return builder.loop(whole, width, LANES, partial(turn, True), carried)


def number(builder: Builder, lanes: Code) -> Row:
    return Row(builder, None, lambda _: lanes)


class Stored(Row):
    """A row of a tensor. `index` counts the tensor's rows."""

    def __init__(self, builder: Builder, pointer: Code, width: Code | None, index: Code) -> None:
        self.pointer, self.index, self.element = pointer, index, pointer.type.pointee
        self.vector = ir.VectorType(self.element, LANES)
        if width:
            super().__init__(builder, width, self._load)
        else:
            lanes = builder.widened(builder.spread(builder.load(pointer)))
            super().__init__(builder, None, lambda _: lanes)

    def halves(self) -> tuple["Stored", "Stored"]:
        return self._split(self.builder.lshr(self.width, I32(1)))

    def past_and_future(self) -> tuple["Stored", "Stored"]:
        """Up to the diagonal, and beyond it, in a stack of square matrices."""
        return self._split(self.builder.add(self.builder.urem(self.index, self.width), I32(1)))

    def dice(self, seed: Row) -> Row:
        """Evenly spread from −½ to ½: a hash of the seed and of each number's place."""
        builder = self.builder

        def scrambled(bits: Code) -> Code:  # as MurmurHash3 ends
            for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
                bits = builder.mul(builder.xor(bits, builder.lshr(bits, INTS(shift))), INTS(factor))
            return bits

        key = scrambled(builder.bitcast(seed.emit(None), INTS))
        first = builder.add(key, builder.spread(builder.mul(self.index, self.width)))

        def throw(turn: Turn) -> Code:
            return builder.sitofp(scrambled(builder.add(first, turn.columns)), FLOATS)

        return Row(builder, self.width, throw) * 2**-32

    def _split(self, at: Code) -> tuple["Stored", "Stored"]:
        builder = self.builder
        rest = builder.gep(self.pointer, [at]), builder.sub(self.width, at)
        return Stored(builder, self.pointer, at, self.index), Stored(builder, *rest, self.index)

    def set(self, row: Row | float) -> None:
        store({self: row if isinstance(row, Row) else number(self.builder, FLOATS(float(row)))})

    def _load(self, turn: Turn) -> Code:
        if not turn.inside:
            return self.builder.widened(self.builder.load(self._address(turn), align=1))
        operands = self._address(turn), I32(1), turn.inside, self.vector(None)
        return self.builder.widened(self._masked("load", self.vector, *operands))

    def _store(self, turn: Turn, numbers: Code) -> None:
        narrow = self.builder.narrowed(numbers, self.element)
        if turn.inside:
            self._masked("store", ir.VoidType(), narrow, self._address(turn), I32(1), turn.inside)
        else:
            self.builder.store(narrow, self._address(turn), align=1)

    def _address(self, turn: Turn) -> Code:
        start = self.builder.gep(self.pointer, [turn.start])
        return self.builder.bitcast(start, self.vector.as_pointer())

    def _masked(self, action: str, result: Any, *operands: Code) -> Code:
        name = f"masked.{action}.v{LANES}{self.element.intrinsic_name}.p0"
        return self.builder.intrinsic(name, result, *operands)


def store(results: dict[Stored, Row]) -> None:
    """All in one loop, which reads before it writes. So a result may replace an operand."""

    def write(turn: Turn, _: Code) -> None:
        for target, numbers in [(target, row.at(turn)) for target, row in results.items()]:
            target._store(turn, numbers)

    next(iter(results)).along(write)
