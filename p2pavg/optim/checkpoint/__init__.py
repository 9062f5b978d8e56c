"""An optimizer's `state_dict`, and its formats."""
