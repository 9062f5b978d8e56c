"""Rules that pick a codec for each tensor. They nest."""

import math
from collections.abc import Mapping, Sequence

from p2pavg.arguments import check_between
from p2pavg.compression.codecs import Codec, CompressionBase, check_compression


class PerTensorCompression(CompressionBase):
    """A codec for each tensor: a sequence in the tensors' order, or a mapping from their names or indices."""

    def __init__(
        self,
        tensor_compressions: Sequence[CompressionBase] | Mapping[str, CompressionBase] | Mapping[int, CompressionBase],
    ) -> None:
        given = (
            tensor_compressions.items() if isinstance(tensor_compressions, Mapping) else enumerate(tensor_compressions)
        )
        self._by_key: dict[object, CompressionBase] = {
            key: check_compression(value, f"tensor_compressions[{key!r}]") for key, value in given
        }

    def choose(self, index: int, name: str | None, size: int) -> Codec:
        key = name if name in self._by_key else index
        if key not in self._by_key:
            tensor = f"tensor {index}" if name is None else f"tensor {index} ({name})"
            raise ValueError(f"PerTensorCompression has {len(self._by_key)} codecs, but none for {tensor}")
        return self._by_key[key].choose(index, name, size)

    def __repr__(self) -> str:
        return f"PerTensorCompression({self._by_key!r})"


class SizeAdaptiveCompression(CompressionBase):
    """`less` for tensors with fewer than `threshold` values, and `greater_equal` for the others."""

    def __init__(self, threshold: int, less: CompressionBase, greater_equal: CompressionBase) -> None:
        check_between("threshold", threshold, -math.inf, math.inf)
        self.threshold = threshold
        self.less = check_compression(less, "less")
        self.greater_equal = check_compression(greater_equal, "greater_equal")

    def choose(self, index: int, name: str | None, size: int) -> Codec:
        return (self.less if size < self.threshold else self.greater_equal).choose(index, name, size)

    def __repr__(self) -> str:
        return f"SizeAdaptiveCompression({self.threshold!r}, {self.less!r}, {self.greater_equal!r})"
