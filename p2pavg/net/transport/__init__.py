"""From a stream to a sealed channel: dialling, listening, the handshake and frames."""
