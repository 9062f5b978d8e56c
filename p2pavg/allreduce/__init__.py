"""The butterfly all-reduce: payloads, shares and the exchange."""
