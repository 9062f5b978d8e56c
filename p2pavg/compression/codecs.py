"""The codecs. Each only names a wire format: the arithmetic is in native/kernels/codecs.h.

Tensors follow each other with no padding, row-major and little-endian. The first three codecs send a plain array,
rounded to nearest with ties to even. On the way to 16 bits fp64 is rounded to fp32, and `BFloat16Compression` clamps an
fp16 tensor to ±65280. The others send each *block* of 1024 values as a header, in fp32 or for fp64 tensors in fp64, and
then a code `c` for each value. A tensor's last block may be short. Its least and greatest values are `lo` and `hi`, and
its largest magnitude is `peak`.

    codec             header      code    value
    ScaledFloat16     lo, hi      fp16    clamp(offset + c * 2**(e - 14), lo, hi), where offset = clamp(0, lo, hi)
                                          and e = floor(log2(max(hi - offset, offset - lo)))
    Uniform8Bit       lo, hi      uint8   lo + c * (hi - lo) / 255
    Quantile8Bit      16 knots    uint8   knot c / 17, interpolated linearly
    Blockwise         peak        int8    peak * c * abs(c) / 127**2
    Blockwise4Bit     peak, s...  int4    peak * 2**-(s // 16) * (1 - s % 16 / 32) * c / 7, with c from -7 to 7

The outer knots are `lo` and `hi`, and the other 14 are evenly spaced quantiles of 64 values from fixed positions. Each
32 values have a uint8 `s`, for the scale that is nearest to their largest magnitude. Two 4-bit codes share a byte, the
first in its low half, and an odd count is padded with 0.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

from p2pavg._native import Format


class CompressionBase(ABC):
    """A codec, or a rule that picks one for each tensor. All members of a group must pick alike."""

    @abstractmethod
    def choose(self, index: int, name: str | None, size: int) -> "Codec":
        """The codec for the tensor at `index`, which has `size` values and maybe a name."""


class Codec(CompressionBase):
    wire_name: ClassVar[str]  # what peers compare, so a user's subclass still matches
    wire_format: ClassVar[Format | None]  # None for the tensor's own dtype

    def choose(self, index: int, name: str | None, size: int) -> "Codec":
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class NoCompression(Codec):
    """Sends the values as they are."""

    wire_name, wire_format = "NoCompression", None


class Float16Compression(Codec):
    """Rounds to fp16, clamped to ±65504. Values under 3e-8 become zero."""

    wire_name, wire_format = "Float16Compression", Format.FLOAT16


class BFloat16Compression(Codec):
    """Rounds to bf16, which has fp32's range and 8 significant bits."""

    wire_name, wire_format = "BFloat16Compression", Format.BFLOAT16


class ScaledFloat16Compression(Codec):
    """Shifts and scales each block into fp16's range before rounding, so that any magnitude keeps 11 bits."""

    wire_name, wire_format = "ScaledFloat16Compression", Format.SCALED16


class Uniform8BitQuantization(Codec):
    """Rounds to 256 evenly spaced levels between each block's least and greatest value."""

    wire_name, wire_format = "Uniform8BitQuantization", Format.UNIFORM8


class Quantile8BitQuantization(Codec):
    """Rounds to 256 levels that follow each block's quantiles, so that they are dense where its values are."""

    wire_name, wire_format = "Quantile8BitQuantization", Format.QUANTILE8


class BlockwiseQuantization(Codec):
    """Scales each block by its largest magnitude, and rounds to 255 levels that are densest at zero."""

    wire_name, wire_format = "BlockwiseQuantization", Format.BLOCKWISE8


class Blockwise4BitQuantization(Codec):
    """Scales each group of 32 values by about its largest magnitude, and rounds to 15 evenly spaced levels."""

    wire_name, wire_format = "Blockwise4BitQuantization", Format.BLOCKWISE4


def check_compression(value: object, what: str) -> CompressionBase:
    if isinstance(value, CompressionBase):
        return value
    if isinstance(value, type) and issubclass(value, CompressionBase):
        raise TypeError(f"{what} must be an instance: write {value.__name__}() for {value.__name__}")
    raise TypeError(f"{what} must be a p2pavg codec such as Float16Compression(), not {value!r}")
