"""Sums of unsigned codes times 8-bit inputs, by the best instructions that the processor has.

Each lane of a register sums one row. Every way here is exact, so all give the same sums.
"""

from typing import Any

from llvmlite import ir

from glassformer.decode.fast.kernels.vectors import I8, I16, INTS, LANES, Vectors
from glassformer.decode.fast.layout import RUN
from glassformer.decode.fast.native import IS_X86, has_feature

_BYTES, _SHORTS = ir.VectorType(I8, 4 * LANES), ir.VectorType(I16, 2 * LANES)
_HAS_VNNI = has_feature("avx512vnni" if LANES == 16 else "avxvnni") and LANES > 4
# x86's instructions that multiply bytes or shorts, and add each two neighbouring products.
_BYTE_PAIRS, _SHORT_PAIRS = {
    4: (has_feature("ssse3") and "x86.ssse3.pmadd.ub.sw.128", IS_X86 and "x86.sse2.pmadd.wd"),
    8: ("x86.avx2.pmadd.ub.sw", "x86.avx2.pmadd.wd"),
    16: ("x86.avx512.pmaddubs.w.512", "x86.avx512.pmaddw.d.512"),
}[LANES]

RUN_WORDS = RUN // 4 if _HAS_VNNI else RUN // 2  # of 32 bits, which hold a run's rounded inputs


class Bytes:
    """VNNI adds four products to a lane in one instruction."""

    def __init__(self, v: Vectors, start: Any) -> None:
        self.v, self.sum = v, start

    @staticmethod
    def inputs(v: Vectors, run: Any) -> Any:
        """A run's whole numbers, as the words that `add` takes one after another."""
        return v.builder.trunc(run, ir.VectorType(I8, RUN))

    @staticmethod
    def unpack(v: Vectors, codes: Any) -> list[Any]:
        """A register of codes, as the weights that meet each of the next words."""
        return [codes]

    def add(self, weights: Any, word: Any) -> None:
        weights = self.v.builder.bitcast(weights, INTS)
        self.sum = self.v.call(f"x86.avx512.vpdpbusd.{32 * LANES}", INTS, self.sum, weights, word)

    def total(self) -> Any:
        return self.sum


class Nibbles(Bytes):
    @staticmethod
    def unpack(v: Vectors, codes: Any) -> list[Any]:
        return [v.builder.and_(v.builder.lshr(codes, _BYTES(n)), _BYTES(15)) for n in (0, 4)]


class NibblesInShorts(Nibbles):
    """Without VNNI the sums stay in 16 bits, which a run cannot overflow: 16 · 15 · 127 < 2¹⁵."""

    def __init__(self, v: Vectors, start: Any) -> None:
        self.v, self.start, self.sum = v, start, _SHORTS(None)

    def add(self, weights: Any, word: Any) -> None:
        pairs = _pairs(self.v, _BYTE_PAIRS, _SHORTS, weights, self.v.builder.bitcast(word, _BYTES))
        self.sum = self.v.pinned(self.v.builder.add(self.sum, pairs))

    def total(self) -> Any:
        return self.v.builder.add(
            self.start, _pairs(self.v, _SHORT_PAIRS, INTS, self.sum, _SHORTS(1))
        )


class BytesAsShorts(Bytes):
    """Without VNNI two products of bytes would overflow 16 bits, so both sides are widened."""

    @staticmethod
    def inputs(v: Vectors, run: Any) -> Any:
        order = [first + i for first in range(0, RUN, 4) for i in (0, 2, 1, 3)]
        return v.builder.trunc(v.shuffle(run, order), ir.VectorType(I16, RUN))

    @staticmethod
    def unpack(v: Vectors, codes: Any) -> list[Any]:
        both = v.builder.bitcast(codes, _SHORTS)
        return [v.builder.and_(both, _SHORTS(255)), v.builder.lshr(both, _SHORTS(8))]

    def add(self, weights: Any, word: Any) -> None:
        pairs = _pairs(self.v, _SHORT_PAIRS, INTS, weights, self.v.builder.bitcast(word, _SHORTS))
        self.sum = self.v.pinned(self.v.builder.add(self.sum, pairs))


def dot_for(bits: int) -> type[Bytes]:
    if _HAS_VNNI:
        return Nibbles if bits == 4 else Bytes
    return NibblesInShorts if bits == 4 else BytesAsShorts


def _pairs(v: Vectors, instruction: Any, result: Any, a: Any, b: Any) -> Any:
    if instruction:
        return v.call(instruction, result, a, b)
    wide, lanes = ir.VectorType(result.element, a.type.count), range(a.type.count)
    products = v.builder.mul(v.builder.sext(a, wide), v.builder.sext(b, wide))
    return v.builder.add(v.shuffle(products, lanes[::2]), v.shuffle(products, lanes[1::2]))
