"""The state that all peers of a run share: its parameters, their fragments, and the outer step."""
