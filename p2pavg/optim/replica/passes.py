"""The native passes over the shared values, and how many threads one gets. No bit depends on either choice.

torch's own number of threads says nothing here, since torchrun sets that to 1 on any host.
"""

from p2pavg import _native
from p2pavg.net.host.machine import idle_cores

THREAD_VALUES = 1 << 19  # fewer don't repay the start of a thread
MOST_THREADS = 8  # more would only wait for memory

engine = _native.OuterEngine(_native.CpuEngine.variants()[0])


def count_threads(values: int) -> int:
    wanted = min(values // THREAD_VALUES, MOST_THREADS)
    return min(wanted, 1 + idle_cores()) if wanted > 1 else 1
