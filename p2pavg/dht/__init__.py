"""The distributed hash table through which peers find each other."""

from p2pavg.dht.dht import DHT, DHTExpiration, ValueWithExpiration, get_dht_time, log_visible_maddrs
from p2pavg.dht.join import JoinError
from p2pavg.errors import ListenError
from p2pavg.net.identity import PeerID

__all__ = [
    "DHT",
    "DHTExpiration",
    "JoinError",
    "ListenError",
    "PeerID",
    "ValueWithExpiration",
    "get_dht_time",
    "log_visible_maddrs",
]
