"""What `matrix.py`'s forks have imported already. The collector would spend seconds on it, here and in each fork."""

import gc
import importlib

MODULES = ["torch._dynamo", "p2pavg.integrations.transformers", "p2pavg.integrations.lightning"]
MODULES += ["transformers.trainer", "transformers.models.llama.modeling_llama", "tests.integrations.lightning_rank"]

gc.disable()
for name in ("tests.integrations.matrix", "tests.integrations.trainers", *MODULES):
    importlib.import_module(name)
gc.freeze()
gc.enable()
