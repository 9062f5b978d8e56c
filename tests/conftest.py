import os

# No test, nor any process that one starts, may join the developer's own swarm or colour its output.
for name in ("P2PAVG_INITIAL_PEERS", "P2PAVG_SWARM_KEY", "P2PAVG_SAME_HOST_LANES", "FORCE_COLOR", "TTY_COMPATIBLE"):
    os.environ.pop(name, None)
