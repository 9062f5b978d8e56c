"""Hivemind 1.1's options that p2pavg has no parameter for: which are ignored, and which can't be honoured."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

logger = logging.getLogger(__name__)

Owner = Literal["DHT", "DHT.get", "DecentralizedAverager", "Optimizer"]


class _Refused(NamedTuple):
    advice: str
    when: Callable[[object], bool] = bool  # other values ask for nothing, and are ignored


def _given(value: object) -> bool:
    return value is not None


def _ignored(names: str) -> dict[str, _Refused | None]:
    return dict.fromkeys(names.split())


_NO_VALIDATORS = _Refused("records aren't validated; keep outsiders away with swarm_key, and check values on reading")
_NO_DELAY = _Refused("steps are applied in order; pass False, and use DiLoCoOptimizer to communicate less often")
_OWN_AVERAGER = "average them with a DecentralizedAverager of your own"

_OPTIONS: dict[Owner, dict[str, _Refused | None]] = {
    "DHT": {
        **_ignored("daemon num_workers shutdown_timeout strict parallel_rpc chunk_size depth_modulo"),
        **_ignored("wait_timeout refresh_timeout bootstrap_timeout blacklist_time backoff_rate reuse_get_requests"),
        **_ignored("cache_locally cache_nearest cache_size cache_refresh_before_expiry cache_on_store"),
        **_ignored("auto_nat nat_port_map force_reachability conn_manager dht_mode idle_timeout tls quic no_listen"),
        **_ignored("use_auto_relay use_relay_hop use_relay_discovery relay_hop_limit trusted_relays"),
        **_ignored("persistent_conn_max_msg_size check_if_identity_free"),
        "use_ipfs": _Refused("there is no public network; run `p2pavg dht` and pass its address as initial_peers"),
        "p2p": _Refused("there is no libp2p daemon to share; share the DHT object itself", _given),
        "node_id": _Refused("a node's id follows from its identity; pass identity_path", _given),
        "authorizer": _Refused("give every peer the same swarm_key, made by `p2pavg keygen`", _given),
        "record_validators": _NO_VALIDATORS,
        "record_validator": _NO_VALIDATORS,
    },
    "DHT.get": _ignored("beam_size num_workers sufficient_expiration_time"),
    "DecentralizedAverager": _ignored("daemon min_vector_size declare_state_period"),
    "Optimizer": {
        **_ignored("allreduce_timeout next_chunk_timeout shutdown_timeout load_state_compression"),
        **_ignored("offload_optimizer delay_state_averaging average_state_every tracker_opts performance_ema_alpha"),
        "delay_optimizer_step": _NO_DELAY,
        "delay_grad_averaging": _NO_DELAY,
        "reuse_grad_buffers": _Refused("pass False, and call zero_grad() after every step as with any optimizer"),
        "grad_averager_factory": _Refused("choose a codec with grad_compression", _given),
        "average_opt_statistics": _Refused(f"optimizer statistics aren't averaged; {_OWN_AVERAGER}"),
        "extra_tensors": _Refused("pass model=, whose buffers are averaged"),
    },
}


def check_options(owner: Owner, options: Mapping[str, object]) -> None:
    """Raises TypeError for an unknown option, and ValueError for one that can't be honoured."""
    for name, value in options.items():
        if name not in _OPTIONS[owner]:
            raise TypeError(f"{owner}() got an unexpected keyword argument {name!r}")
        if (refused := _OPTIONS[owner][name]) and refused.when(value):
            raise ValueError(f"{owner}'s option {name} isn't supported: {refused.advice}")
        logger.debug("Ignoring %s's option %s, which means nothing in p2pavg", owner, name)
