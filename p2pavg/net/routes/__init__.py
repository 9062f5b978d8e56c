"""Who can be dialled, and ways to a peer that can't: it dials us, both punch a hole, or a relay joins them."""
