"""The transport: identities, addresses, the handshake, frames, RPC, liveness and lanes."""
