"""How a run outlives its trainers: its record in the DHT, and its state on the way to seeds and readers."""
