"""Fit a sine with Lightning. Run one copy on each site:

P2PAVG_INITIAL_PEERS=SEED python lightning_sine.py
"""

import argparse

import lightning
import torch
from torch import nn

from p2pavg import DHT
from p2pavg.integrations.lightning import DiLoCoCallback

parser = argparse.ArgumentParser()
parser.add_argument("--run-id", default="sine", help="the same on all sites, and new for each experiment")
own = parser.parse_args()


class Sine(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))

    def training_step(self, x):
        return nn.functional.mse_loss(self.net(x), x.sin())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


model, loader = Sine(), torch.utils.data.DataLoader(torch.linspace(-3, 3, 1600).unsqueeze(1), 32, shuffle=True)
diloco = DiLoCoCallback(dht=DHT, run_id=own.run_id, num_inner_steps=10, verbose=True)
lightning.Trainer(max_epochs=3, callbacks=[diloco]).fit(model, loader)
