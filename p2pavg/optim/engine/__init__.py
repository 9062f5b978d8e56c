"""The trainer's thread, the network's thread, and the bridge between them."""
