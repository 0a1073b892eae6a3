"""LLVM code that widens and rounds 16-bit floats, or vectors of them, in integer arithmetic.

Numba has no such types on the CPU, so all kernels see bfloat16 as uint16 and float16 as int16.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from mhc_np.arrays import DType
from mhc_np.kernels.tile.llvm import in_lanes_of

_FLOAT16_BITS, _BFLOAT16_BITS = np.dtype(np.int16), np.dtype(np.uint16)
_INFINITY = 0x7F800000  # the bits of float32's
_REBIAS = (127 - 15) << 23  # from float16's exponent to float32's


def stored_type(dtype: DType) -> DType:
    """The type as which kernels see an array of `dtype`."""
    if dtype.itemsize != 2:
        return dtype
    return _FLOAT16_BITS if dtype.char == "e" else _BFLOAT16_BITS


def widen(builder: Any, stored: Any, dtype: Any) -> Any:
    """Emit the conversion of 16-bit patterns to float32. `dtype` tells bfloat16 from float16."""
    integers, floats = _word_types(stored)
    word = builder.zext(stored, integers)
    if dtype == types.uint16:
        return builder.bitcast(builder.shl(word, integers(16)), floats)

    magnitude = builder.and_(word, integers(0x7FFF))
    moved = builder.shl(magnitude, integers(13))
    subnormal = builder.fmul(builder.sitofp(magnitude, floats), floats(2.0**-24))
    result = builder.select(
        builder.icmp_signed("<", magnitude, integers(0x0400)),
        builder.bitcast(subnormal, integers),
        builder.add(moved, integers(_REBIAS)),
    )
    not_finite = builder.icmp_signed(">=", magnitude, integers(0x7C00))
    result = builder.select(not_finite, builder.or_(moved, integers(_INFINITY)), result)
    sign = builder.shl(builder.xor(word, magnitude), integers(16))
    return builder.bitcast(builder.or_(result, sign), floats)


def narrow(builder: Any, value: Any, dtype: Any) -> Any:
    """Emit the rounding of float32 to the 16-bit patterns of `dtype`: to nearest, ties to even."""
    integers, floats = _word_types(value)

    def round_off_bits(word: Any, count: int) -> Any:
        odd = builder.and_(builder.lshr(word, integers(count)), integers(1))
        below_half = integers((1 << count - 1) - 1)
        return builder.lshr(builder.add(builder.add(word, below_half), odd), integers(count))

    word, is_nan = builder.bitcast(value, integers), builder.fcmp_unordered("uno", value, value)
    if dtype == types.uint16:
        # Rounding some NaNs would carry out of the mantissa.
        result = round_off_bits(builder.select(is_nan, integers(0x7FC00000), word), 16)
    else:
        magnitude = builder.and_(word, integers(0x7FFFFFFF))
        normal = round_off_bits(builder.sub(magnitude, integers(_REBIAS)), 13)
        overflows = builder.icmp_signed(">", normal, integers(0x7C00))
        # At 0.5, float32's last place is float16's smallest subnormal, so adding 0.5 rounds to it.
        plus_half = builder.fadd(builder.bitcast(magnitude, floats), floats(0.5))
        result = builder.select(
            builder.icmp_signed("<", magnitude, integers(_REBIAS + (1 << 23))),
            builder.sub(builder.bitcast(plus_half, integers), integers(126 << 23)),
            builder.select(overflows, integers(0x7C00), normal),
        )
        sign = builder.lshr(builder.xor(word, magnitude), integers(16))
        result = builder.select(is_nan, integers(0x7E00), builder.or_(result, sign))
    return builder.trunc(result, in_lanes_of(value, ir.IntType(16)))


def _word_types(value: Any) -> tuple[Any, Any]:
    """The LLVM types int32 and float32, with as many lanes as `value`."""
    return in_lanes_of(value, ir.IntType(32)), in_lanes_of(value, ir.FloatType())
