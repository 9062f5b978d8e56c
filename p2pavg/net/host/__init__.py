"""What this machine gives the protocol: sockets, a clock, randomness, threads and memory."""
