"""DiLoCo by hand, on a subclass of DecentralizedAverager that schedules its step early and triggers it later.

    python averager_subclass.py                            # prints its address
    python averager_subclass.py --initial-peers ADDRESS    # in another terminal

DiLoCoOptimizer does the same, and also brings back a peer that has missed a round.
"""

import argparse

import torch

from p2pavg import DHT, DecentralizedAverager, log_visible_maddrs


class DiLoCoAverager(DecentralizedAverager):
    """Its tensors are the `.grad` buffers of the outer optimizer, whose parameters all peers have in common."""

    def __init__(self, parameters, dht, **options):
        self.local = list(parameters)
        self.shared = [each.detach().clone() for each in self.local]
        self.outer = torch.optim.SGD(self.shared, lr=1, momentum=0.9, nesterov=True)
        self.epoch = 0
        for shared in self.shared:
            shared.grad = torch.zeros_like(shared)
            self.outer.state[shared]["momentum_buffer"] = torch.zeros_like(shared)
        super().__init__([shared.grad for shared in self.shared], dht, **options)

    def schedule_step(self):
        """The group forms in the background, while the inner steps run."""
        return self.step(wait=False, require_trigger=True)

    @torch.no_grad()
    def finish_step(self, control):
        with self.get_tensors() as gradients:
            for gradient, shared, local in zip(gradients, self.shared, self.local, strict=True):
                torch.sub(shared, local, out=gradient)
        control.allow_allreduce()
        control.result()
        with self.get_tensors():  # so that a download sees all of the step or none of it
            peers, epoch = len(self.last_round.members), self.epoch + 1  # for DiLoCoOptimizer's default momentum
            self.outer.param_groups[0]["momentum"] = 0.9 * (1 - 1 / peers) * epoch / (epoch + 5)
            self.outer.step()
            self._start_epoch(epoch)

    def get_current_state(self):
        momentum = [self.outer.state[shared]["momentum_buffer"] for shared in self.shared]
        return {"epoch": self.epoch}, self.shared + momentum

    @torch.no_grad()
    def catch_up(self):
        if (state := self.load_state_from_peers()) and state[0]["epoch"] > self.epoch:
            with self.get_tensors():
                for own, theirs in zip(self.get_current_state()[1], state[1], strict=True):
                    own.copy_(theirs)
                self._start_epoch(state[0]["epoch"])

    def _start_epoch(self, epoch):
        self.epoch = self.state_sharing_priority = epoch
        for shared, local in zip(self.shared, self.local, strict=True):
            local.copy_(shared)


def make_model():
    """The same on every peer."""
    model = torch.nn.Linear(8, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    return model


def train(model, averager, epochs):
    inner = torch.optim.SGD(model.parameters(), lr=0.02)
    while averager.epoch < epochs:
        control = averager.schedule_step()
        for _ in range(20):
            inputs = torch.randn(16, 8)
            loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
            inner.zero_grad()
            loss.backward()
            inner.step()
        averager.finish_step(control)
        print(f"epoch {averager.epoch}: loss {loss.item():.5f}, {len(averager.last_round.members)} peers")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--initial-peers", nargs="*")
    model = make_model()
    with (
        DHT(parser.parse_args().initial_peers) as dht,
        DiLoCoAverager(model.parameters(), dht, prefix="demo") as averager,
    ):
        log_visible_maddrs(dht.get_visible_maddrs())
        averager.catch_up()
        train(model, averager, epochs=10)


if __name__ == "__main__":
    main()
