"""The ways to fail, and the words that name a lost peer's fault."""

from __future__ import annotations

from enum import StrEnum


class Reason(StrEnum):
    """Why a peer was left out of a round."""

    LEFT = "left"
    DISCONNECTED = "disconnected"
    UNRESPONSIVE = "unresponsive"
    STRAGGLER = "straggler"
    UNREACHABLE = "unreachable"
    SCHEMA_MISMATCH = "schema_mismatch"
    NON_FINITE = "non_finite"
    OPPOSED = "opposed"
    CANCELLED = "cancelled"
    STALE = "stale"


class DialFailure(StrEnum):
    """Why an address gave no connection.

    When a peer's addresses fail in different ways, the first of these is reported, since it says most. Proof that the
    peer is gone comes last, because it holds only if every address gives it.
    """

    DUPLICATE_IDENTITY = "duplicate_identity"
    NOT_INVITED = "not_invited"
    WRONG_KEY = "wrong_key"
    WRONG_VERSION = "wrong_version"
    BUSY = "busy"
    SILENT = "silent"
    CLOSED = "closed"
    UNREACHABLE = "unreachable"
    UNRESOLVED = "unresolved"
    WRONG_PEER = "wrong_peer"
    NOT_P2PAVG = "not_p2pavg"
    REFUSED = "refused"
    SELF = "self"


class P2PAvgError(Exception):
    """The base of this library's own errors."""


class ShutdownError(P2PAvgError, RuntimeError):
    """The object was shut down, never started, or belongs to the parent of a forked process."""


class ListenError(P2PAvgError, OSError):
    """A local address can't be listened on."""


class NetworkError(P2PAvgError):
    """Talking to a peer failed. The fault is the peer's or the network's, never the caller's."""


class DialError(NetworkError):
    def __init__(self, failure: DialFailure, detail: str) -> None:
        super().__init__(failure, detail)
        self.failure = failure
        self.detail = detail

    def __str__(self) -> str:
        return self.detail


class ConnectionLostError(NetworkError):
    """An open connection closed, was reset, or gave no answer in time."""


class ProtocolError(NetworkError):
    """A peer sent something malformed, or past a limit."""


class RemoteError(NetworkError):
    """A peer understood a request and refused it. Handlers raise it to send their reason."""
