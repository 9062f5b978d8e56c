"""What a seed keeps of its swarm's runs: their records and snapshots, in a folder. Nothing here imports torch."""
