"""Optimizers that train one model across peers that come and go. See docs/training.md."""

from p2pavg.optim.diloco import AllReduceStrategy, DiLoCoOptimizer
from p2pavg.optim.optimizer import Optimizer
from p2pavg.optim.reading import ModelSnapshot, fetch_model
from p2pavg.optim.sampler import SlotSampler

__all__ = ["AllReduceStrategy", "DiLoCoOptimizer", "ModelSnapshot", "Optimizer", "SlotSampler", "fetch_model"]
