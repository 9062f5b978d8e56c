"""How tensors travel: the codecs, and the choosers that pick one for each tensor. See docs/reference/compression.md."""

from p2pavg.compression.choosers import PerTensorCompression, SizeAdaptiveCompression
from p2pavg.compression.codecs import (
    BFloat16Compression,
    Blockwise4BitQuantization,
    BlockwiseQuantization,
    CompressionBase,
    Float16Compression,
    NoCompression,
    Quantile8BitQuantization,
    ScaledFloat16Compression,
    Uniform8BitQuantization,
)

__all__ = [
    "BFloat16Compression",
    "Blockwise4BitQuantization",
    "BlockwiseQuantization",
    "CompressionBase",
    "Float16Compression",
    "NoCompression",
    "PerTensorCompression",
    "Quantile8BitQuantization",
    "ScaledFloat16Compression",
    "SizeAdaptiveCompression",
    "Uniform8BitQuantization",
]
