"""How good a model the default settings give, beside one machine and beside averaging at every step."""
