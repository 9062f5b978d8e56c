"""Fault-tolerant peer-to-peer averaging of PyTorch tensors.

Names are imported on first use, so that a seed or a diagnosis never pays for torch.
"""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from p2pavg.version import __version__ as __version__

# Each public name and the module that has it.
_EXPORTS: dict[str, str] = {
    "AllreduceException": "p2pavg.averaging",
    "AveragingMode": "p2pavg.averaging",
    "AveragingStage": "p2pavg.averaging",
    "DecentralizedAverager": "p2pavg.averaging",
    "Exclusion": "p2pavg.averaging",
    "MatchmakingException": "p2pavg.averaging",
    "Reason": "p2pavg.averaging",
    "RoundReport": "p2pavg.averaging",
    "StepControl": "p2pavg.averaging",
    "average_metrics": "p2pavg.averaging",
    "BFloat16Compression": "p2pavg.compression",
    "Blockwise4BitQuantization": "p2pavg.compression",
    "BlockwiseQuantization": "p2pavg.compression",
    "CompressionBase": "p2pavg.compression",
    "Float16Compression": "p2pavg.compression",
    "NoCompression": "p2pavg.compression",
    "PerTensorCompression": "p2pavg.compression",
    "Quantile8BitQuantization": "p2pavg.compression",
    "ScaledFloat16Compression": "p2pavg.compression",
    "SizeAdaptiveCompression": "p2pavg.compression",
    "Uniform8BitQuantization": "p2pavg.compression",
    "DHT": "p2pavg.dht",
    "DHTExpiration": "p2pavg.dht",
    "JoinError": "p2pavg.dht",
    "ListenError": "p2pavg.dht",
    "PeerID": "p2pavg.dht",
    "ValueWithExpiration": "p2pavg.dht",
    "get_dht_time": "p2pavg.dht",
    "log_visible_maddrs": "p2pavg.dht",
    "P2PAvgError": "p2pavg.errors",
    "ShutdownError": "p2pavg.errors",
    "AllReduceStrategy": "p2pavg.optim",
    "DiLoCoOptimizer": "p2pavg.optim",
    "ModelSnapshot": "p2pavg.optim",
    "Optimizer": "p2pavg.optim",
    "SlotSampler": "p2pavg.optim",
    "fetch_model": "p2pavg.optim",
}

__all__ = sorted(_EXPORTS)  # noqa: PLE0605

if TYPE_CHECKING:
    from p2pavg.averaging import *  # noqa: F403
    from p2pavg.compression import *  # noqa: F403
    from p2pavg.dht import *  # noqa: F403
    from p2pavg.errors import P2PAvgError as P2PAvgError
    from p2pavg.errors import ShutdownError as ShutdownError
    from p2pavg.optim import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name not in _EXPORTS:
            if name.isidentifier() and not name.startswith("_") and find_spec(f"{__name__}.{name}"):
                return import_module(f"{__name__}.{name}")
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            value = globals()[name] = getattr(import_module(_EXPORTS[name]), name)
        except ImportError as error:
            if find_spec("p2pavg._native") is None:
                raise ImportError(
                    f"p2pavg was imported from {Path(__file__).parent}, where its native module isn't built. If that "
                    "is a clone, start Python in another directory, or run scripts/setup there. If it was installed "
                    "as a seed, install the whole package with `pip install .`"
                ) from error
            raise
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_EXPORTS})
