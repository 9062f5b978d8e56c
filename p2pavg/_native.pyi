import enum
from collections.abc import Sequence

class Format(enum.Enum):
    FLOAT32 = 0
    FLOAT64 = 1
    FLOAT16 = 2
    BFLOAT16 = 3
    SCALED16 = 4
    UNIFORM8 = 5
    QUANTILE8 = 6
    BLOCKWISE8 = 7

class TensorError(ValueError):
    args: tuple[int, str]

class Layout:
    def __init__(self, tensors: Sequence[tuple[int, Format, Format]], chunk_bytes: int) -> None: ...
    @property
    def chunk_bytes(self) -> int: ...
    @property
    def offsets(self) -> list[int]: ...

class Engine:
    def mark(self, stream: int) -> None: ...

class CpuEngine(Engine):
    def __init__(self, variant: str) -> None: ...
    @staticmethod
    def variants() -> list[str]: ...

class Bound:
    def __init__(self, engine: Engine, layout: Layout, tensors: Sequence[object | None]) -> None: ...
    def find_non_finite(self) -> int | None: ...
    def encode(self, lo: int, hi: int, scratch: memoryview) -> memoryview | None: ...
    def reduce(
        self, lo: int, hi: int, parts: Sequence[memoryview | None], weights: Sequence[float], out: memoryview
    ) -> None: ...
    def apply(self, staged: memoryview, alpha: float) -> None: ...
