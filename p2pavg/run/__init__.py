"""The rules of a training run, as pure functions and state machines. Nothing here imports torch."""
