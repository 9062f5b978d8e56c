"""Whether a peer that has run out of data, whose length nobody knew, can finish where it is.

It can if all others run out at that step too, which each says in the DHT. To finish and see wouldn't do: nobody awaits
a peer that has finished, so it could no longer ask them to stop.
"""

from __future__ import annotations

import time

from p2pavg.dht import DHT, get_dht_time
from p2pavg.integrations.terms import further_on
from p2pavg.optim import DiLoCoOptimizer
from p2pavg.optim.engine.stepper import Stepper
from p2pavg.run.messages import Activity

POLL_SECONDS = 0.2
_TRAINING = (Activity.TRAINING, Activity.LAUNCHED)


def _ask(stepper: Stepper, dht: DHT, timeout: float) -> bool:
    step, give_up = stepper.global_step, time.monotonic() + timeout
    key = f"out of data at step {step} of {stepper.position.current.birth.hex()} {stepper.position.current.root.hex()}"
    if stepper.others.peers:
        stepper.site.wait(dht.store(key, True, get_dht_time() + timeout, str(dht.peer_id), return_future=True))
    while time.monotonic() < give_up:
        training = [each for each in stepper.others.peers if each.activity in _TRAINING]
        if any(each.activity in _TRAINING for each in further_on(stepper)):
            return False
        found = stepper.site.wait(dht.get(key, return_future=True)) if training else None
        out = found.value if found and isinstance(found.value, dict) else {}
        if all(str(each.contact.peer_id) in out for each in training):
            break
        stepper.site.tick()
        time.sleep(POLL_SECONDS)
    return True


def do_all_run_out(optimizer: DiLoCoOptimizer, timeout: float) -> bool:
    """Every rank calls it. It waits until each other peer has run out, has left, or has gone past this step."""
    stepper, dht = optimizer._stepper, optimizer.dht
    return bool(stepper.site.run(lambda: dht is not None and _ask(stepper, dht, timeout)))
