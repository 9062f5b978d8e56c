"""How a real trainer's end is told, for each way in which a program can end."""

import json
import os
import subprocess
import sys

from p2pavg import DHT
from p2pavg.dht.settings import read_initial_peers
from p2pavg.diagnose.diagnosis import Survey
from p2pavg.diagnose.model import to_json

# One process imports torch and forks the others, which end as programs do.
PROGRAM = """
import atexit, contextlib, os, sys
atexit.register(os._exit, 0)  # after all other hooks, in place of torch's slow end
import torch, p2pavg.optim.diloco

torch.optim.SGD(torch.nn.Linear(2, 1).parameters())
for way in sys.argv[2:]:
    if os.fork():
        os.wait()
        continue
    (scope, error), model = way.split(), torch.nn.Linear(2, 1)
    dht = p2pavg.DHT(sys.argv[1], name=way)
    optimizer = p2pavg.DiLoCoOptimizer(
        dht=dht, run_id=way, model=model, batch_size=1, num_inner_steps=9, inner_optimizer=torch.optim.SGD
    )
    with dht if scope != "bare" else contextlib.nullcontext():
        with optimizer if scope == "both" else contextlib.nullcontext():
            raise eval(error)("a secret")
"""
FAILURES = ["both ValueError", "dht ZeroDivisionError", "bare OSError"]
OTHER_ENDS = ["both KeyboardInterrupt", "bare KeyboardInterrupt", "both SystemExit"]


def test_an_exception_is_a_failure_with_or_without_with_and_ctrl_c_is_none():
    with DHT(host_maddrs="/ip4/127.0.0.1/tcp/0") as seed:
        address, environment = str(seed.get_visible_maddrs()[0]), os.environ | {"OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-c", PROGRAM, address, *FAILURES, *OTHER_ENDS]
        log = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr
        saved = to_json(Survey(read_initial_peers(address)[0], timeout=30).diagnose())
    diagnosis = json.loads(saved)
    expected = {way: (True, f"it failed with {way.split()[1]}") for way in FAILURES}
    expected |= dict.fromkeys(OTHER_ENDS, (False, "it shut down"))
    assert {each["name"]: (each["failed"], each["detail"]) for each in diagnosis["departed"]} == expected, log
    assert [each["severity"] for each in diagnosis["findings"]] == ["error"] * 3 + ["warning"] * 3
    assert ("secret" in log, b"secret" in saved) == (True, False)
