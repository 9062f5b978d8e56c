"""The public surface, which is kept for ever. A change here is a change of the manual too, and may only add."""

import ast
import dataclasses
import importlib
import inspect
from functools import partial
from pathlib import Path

import pytest
import torch

import p2pavg
from p2pavg import cli
from tests.surface import COMMANDS, flags_of, signature_of

EXPORTS = {
    "p2pavg.dht": "DHT DHTExpiration JoinError ListenError PeerID ValueWithExpiration get_dht_time log_visible_maddrs",
    "p2pavg.averaging": "AllreduceException AveragingMode AveragingStage DecentralizedAverager Exclusion "
    "MatchmakingException Reason RoundReport StepControl average_metrics",
    "p2pavg.compression": "BFloat16Compression Blockwise4BitQuantization BlockwiseQuantization CompressionBase "
    "Float16Compression NoCompression PerTensorCompression Quantile8BitQuantization ScaledFloat16Compression "
    "SizeAdaptiveCompression Uniform8BitQuantization",
    "p2pavg.optim": "AllReduceStrategy DiLoCoOptimizer ModelSnapshot Optimizer SlotSampler fetch_model",
}
TOP_LEVEL_ONLY = "P2PAvgError ShutdownError"
CODECS = (
    "NoCompression",
    "Float16Compression",
    "BFloat16Compression",
    "ScaledFloat16Compression",
    "Uniform8BitQuantization",
    "Quantile8BitQuantization",
    "BlockwiseQuantization",
    "Blockwise4BitQuantization",
)

SIGNATURES = {
    "DHT": "(initial_peers=None, *, start=True, await_ready=True, host_maddrs=None, announce_maddrs=None, "
    "identity_path=None, client_mode=False, startup_timeout=60, ensure_bootstrap_success=True, bucket_size=20, "
    "num_replicas=5, name=None, swarm_key=None, peer_timeout=15, same_host_lanes=True, relay=False, "
    "use_relay=True, proxy=None, **hivemind_options)",
    "DHT.store": "(key, value, expiration_time, subkey=None, return_future=False)",
    "DHT.get": "(key, latest=False, return_future=False, **hivemind_options)",
    "DHT.get_visible_maddrs": "(latest=False)",
    "PeerID.from_base58": "(text)",
    "PeerID.to_base58": "()",
    "PeerID.to_bytes": "()",
    "ValueWithExpiration": "(value, expiration_time)",
    "get_dht_time": "()",
    "log_visible_maddrs": "(visible_maddrs, only_p2p=False)",
    "DecentralizedAverager": "(averaged_tensors, dht, *, start=True, prefix, target_group_size=None, min_group_size=2, "
    "initial_group_bits='', min_matchmaking_time=5.0, request_timeout=3.0, averaging_alpha=1.0, part_size_bytes=None, "
    "allreduce_timeout=None, next_chunk_timeout=None, sender_timeout=None, reducer_timeout=None, "
    "compression=NoCompression(), state_compression=NoCompression(), tensor_infos=None, bandwidth=None, "
    "auxiliary=False, allow_state_sharing=None, client_mode=None, shutdown_timeout=5, straggler_timeout=60.0, "
    "expected_peers=None, reduce_device=None, **hivemind_options)",
    "DecentralizedAverager.step": "(gather=None, scheduled_time=None, weight=None, timeout=None, allow_retries=True, "
    "require_trigger=False, wait=True)",
    "DecentralizedAverager.get_tensors": "()",
    "DecentralizedAverager.get_current_state": "()",
    "DecentralizedAverager.load_state_from_peers": "(wait=True, timeout=None)",
    "DecentralizedAverager.get_group_bits": "()",
    "DecentralizedAverager.set_group_bits": "(group_bits)",
    "StepControl.allow_allreduce": "()",
    "StepControl.cancel": "()",
    "StepControl.result": "(timeout=None)",
    "Exclusion": "(peer_id, name, phase, reason, detail)",
    "AllreduceException": "(message='', report=None)",
    "average_metrics": "(dht, prefix, metrics, weight=1, *, timeout=None, **averager_options)",
    "CompressionBase.choose": "(index, name, size)",
    "PerTensorCompression": "(tensor_compressions)",
    "SizeAdaptiveCompression": "(threshold, less, greater_equal)",
    "DiLoCoOptimizer": "(*, dht, run_id, batch_size, num_inner_steps, outer_optimizer=None, inner_optimizer, "
    "params=None, "
    "scheduler=None, grad_compression=NoCompression(), state_averaging_compression=NoCompression(), "
    "all_reduce_strategy=AllReduceStrategy.WAIT_FOR_ALL, timeout_waiting_for_peers=None, matchmaking_time=15.0, "
    "averaging_timeout=60.0, load_state_timeout=600.0, client_mode=None, averager_opts=None, tracker_opts=None, "
    "verbose=False, min_peers=1, expected_peers=None, process_group=None, max_update_ratio=20.0, num_fragments=1, "
    "overlap_steps=0, fragment_update_alpha=0.0, model=None, config=None, **hivemind_options)",
    "DiLoCoOptimizer.step": "(closure=None, batch_size=None, scaler=None)",
    "Optimizer": "(*, dht, run_id, target_batch_size, optimizer, batch_size_per_step=None, params=None, "
    "scheduler=None, use_local_updates=False, matchmaking_time=15.0, averaging_timeout=60.0, "
    "grad_compression=NoCompression(), state_averaging_compression=NoCompression(), client_mode=None, "
    "auxiliary=False, averager_opts=None, verbose=False, max_update_ratio=20.0, model=None, "
    "load_state_timeout=600.0, config=None, **hivemind_options)",
    "Optimizer.step": "(closure=None, batch_size=None, scaler=None, **aliases)",
    "fetch_model": "(dht, run_id, timeout=60, epoch=None)",
    "SlotSampler": "(optimizer, length, seed=0, shards=1)",
    "ModelSnapshot": "(tensors, epoch, samples, config=<factory>)",
    **dict.fromkeys(CODECS, "()"),
    **{
        f"{owner}.{method}": signature
        for owner in ("DHT", "DecentralizedAverager")
        for method, signature in {
            "run_in_background": "(await_ready=True, timeout=None)",
            "wait_until_ready": "(timeout=None)",
            "is_alive": "()",
            "shutdown": "()",
        }.items()
    },
    **{
        f"{owner}.{method}": signature
        for owner in ("DiLoCoOptimizer", "Optimizer")
        for method, signature in {
            "zero_grad": "(set_to_none=True)",
            "state_dict": "()",
            "load_state_dict": "(state_dict)",
            "load_state_from_peers": "()",
            "finish": "()",
            "train": "()",
            "eval": "()",
            "log_metrics": "(metrics)",
            "is_alive": "()",
            "shutdown": "()",
        }.items()
    },
}

_OPTIMIZER = (
    "defaults global_step inner_optimizer last_round ledger local_epoch param_groups "
    "scheduler slot state state_averager tracker"
)
_SETTINGS = "auxiliary averaging_timeout batch_size_per_step client_mode dht matchmaking_time run_id "
_SETTINGS += "target_batch_size use_local_updates"
_REPORT = "round_id members total_weight attempts missed_rounds seconds bytes_sent bytes_received resets excluded"
# Besides the methods in SIGNATURES, and whatever a base class from outside p2pavg brings.
ATTRIBUTES = {
    "DHT": "client_mode initial_peers peer_id",
    "PeerID": "",
    "ValueWithExpiration": "expiration_time value",
    "DecentralizedAverager": "allow_state_sharing client_mode dht last_round matchmaking_kwargs mode peer_id prefix "
    "state_sharing_priority total_size",
    "StepControl": "allow_retries began_allreduce scheduled_time stage triggered weight",
    "RoundReport": _REPORT,
    "Exclusion": "detail name peer_id phase reason",
    "AllreduceException": "report",
    "PerTensorCompression": "choose",
    "SizeAdaptiveCompression": "choose greater_equal less threshold",
    **dict.fromkeys(CODECS, "choose"),
    "DiLoCoOptimizer": f"{_OPTIMIZER} {_SETTINGS} num_inner_steps",
    "Optimizer": f"{_OPTIMIZER} {_SETTINGS}",
    "optimizer.last_round": f"{_REPORT} epoch num_peers global_batch compute_seconds wait_seconds exchange_seconds "
    "hidden_seconds metrics",
    "optimizer.state_averager": "inner_optimizer optimizer",
    "optimizer.tracker": "global_epoch global_progress local_progress pause_updates",
    "optimizer.tracker.local_progress": "epoch samples_accumulated",
    "optimizer.tracker.global_progress": "epoch num_peers samples_accumulated",
}
# Shared between the library's modules, and no part of the promise.
INTERNAL = {
    "PeerID": "has_signed multihash",
    "optimizer.last_round": "of",
    **dict.fromkeys(CODECS, "wire_format wire_name"),
}
LEFT_TO_SUBCLASSES = (
    "main_parameters offloaded_optimizer warn schedule_step local_samples_accumulated local_times_accumulated"
)

FLAGS = {
    "demo": "--data --html --inner-steps --rounds",
    "dht": "--announce-maddrs --host-maddrs --http --identity-path --initial-peers --name --swarm-key-file "
    "--relay --no-relay --relay-rate --proxy --data-dir --keep-gb",
    "diagnose": "--dot --from --html --http --initial-peers --interval --json --probe --swarm-key-file --time-limit "
    "--proxy "
    "--timeout --watch",
    "forget": "--initial-peers --proxy --run-id --swarm-key-file --timeout --yes",
    "invite": "--expires --initial-peers --proxy --swarm-key-file --timeout",
    "keygen": "",
    "revoke": "--initial-peers --proxy --swarm-key-file --timeout",
    "rollback": "--epoch --generation --initial-peers --proxy --run-id --swarm-key-file --timeout",
    "runs": "--initial-peers --json --proxy --run-id --swarm-key-file --timeout",
    "pull": "--epoch --every --generation --initial-peers --proxy --run-id --swarm-key-file --timeout",
}


@pytest.mark.parametrize("module", EXPORTS)
def test_each_package_exports_its_names_and_the_top_has_the_same_objects(module):
    package = importlib.import_module(module)
    assert sorted(package.__all__) == EXPORTS[module].split()
    assert all(getattr(p2pavg, name) is getattr(package, name) for name in package.__all__)


def test_the_top_exports_everything_and_type_checkers_see_it():
    expected = sorted(" ".join([*EXPORTS.values(), TOP_LEVEL_ONLY]).split())
    nodes = ast.walk(ast.parse(Path(p2pavg.__file__).read_text()))
    aliases = [(node.module, alias) for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names]
    seen = [alias.name for _, alias in aliases if alias.asname == alias.name]
    seen += [name for module, alias in aliases if alias.name == "*" for name in importlib.import_module(module).__all__]
    assert (sorted(p2pavg.__all__), sorted(seen)) == (expected, sorted([*expected, "__version__"]))
    assert set(expected) <= set(dir(p2pavg))


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="has no attribute 'Averager'"):
        _ = p2pavg.Averager


def test_signatures():
    assert {name: signature_of(name) for name in SIGNATURES} == SIGNATURES


@pytest.fixture(scope="module")
def instances():
    model, sgd = torch.nn.Linear(1, 1), partial(torch.optim.SGD, lr=0.1)
    shared = {"params": list(model.parameters()), "matchmaking_time": 0}
    codec = p2pavg.NoCompression()
    with (
        p2pavg.DHT() as dht,
        p2pavg.DecentralizedAverager([], dht, prefix="a", min_group_size=1, min_matchmaking_time=0) as averager,
        p2pavg.Optimizer(dht=dht, run_id="b", target_batch_size=1, optimizer=sgd, **shared) as optimizer,
        p2pavg.DiLoCoOptimizer(
            dht=dht, run_id="c", batch_size=1, num_inner_steps=1, inner_optimizer=sgd, outer_optimizer=sgd, **shared
        ) as diloco,
    ):
        (control := averager.step(wait=False)).result(60)
        diloco.step()
        exported = [
            *(dht, dht.peer_id, p2pavg.ValueWithExpiration(1, 2), averager, control, averager.last_round),
            p2pavg.Exclusion(dht.peer_id, "name", "commit", p2pavg.Reason.LEFT, "detail"),
            *(p2pavg.AllreduceException(), optimizer, diloco),
            *(p2pavg.PerTensorCompression([codec]), p2pavg.SizeAdaptiveCompression(1, codec, codec)),
            *(getattr(p2pavg, name)() for name in CODECS),
        ]
        yield {type(each).__name__: each for each in exported} | {
            "optimizer.last_round": diloco.last_round,
            "optimizer.state_averager": diloco.state_averager,
            "optimizer.tracker": diloco.tracker,
            "optimizer.tracker.local_progress": diloco.tracker.local_progress,
            "optimizer.tracker.global_progress": diloco.tracker.global_progress,
        }


def test_members(instances):
    assert instances.keys() == ATTRIBUTES.keys()
    for name, instance in instances.items():
        methods = {key.partition(".")[2] for key in SIGNATURES if key.startswith(f"{name}.")}
        promised = methods | set(ATTRIBUTES[name].split())
        foreign = [base for base in type(instance).__mro__ if not base.__module__.startswith("p2pavg")]
        tolerated = {member for base in foreign for member in dir(base)} | set(INTERNAL.get(name, "").split())
        found = {member for member in dir(instance) if not member.startswith("_")}
        assert (name, promised - found, found - promised - tolerated) == (name, set(), set())


def test_what_can_be_set_and_what_is_left_to_subclasses(instances):
    def settable(cls):
        return {name for name, member in inspect.getmembers(cls) if isinstance(member, property) and member.fset}

    assert settable(p2pavg.DecentralizedAverager) == {"allow_state_sharing", "state_sharing_priority"}
    assert settable(p2pavg.StepControl) == {"scheduled_time", "weight"}
    assert not set(LEFT_TO_SUBCLASSES.split()) & set(dir(instances["DecentralizedAverager"]))
    with pytest.raises(dataclasses.FrozenInstanceError):
        instances["RoundReport"].attempts = 2


def test_enums():
    def values(enum):
        return {member.name: member.value for member in enum}

    stages = ["IDLE", "LOOKING_FOR_GROUP", "AWAITING_TRIGGER", "RUNNING_ALLREDUCE", "FINISHED"]
    reasons = "left disconnected unresponsive straggler unreachable schema_mismatch non_finite opposed cancelled stale"
    assert values(p2pavg.AveragingMode) == {"NODE": 0, "CLIENT": 1, "AUX": 2}
    assert values(p2pavg.AveragingStage) == {name: number for number, name in enumerate(stages)}
    assert values(p2pavg.AllReduceStrategy) == {"WAIT_FOR_ALL": "WAIT_FOR_ALL", "NO_WAIT": "NO_WAIT"}
    assert values(p2pavg.Reason) == {reason.upper(): reason for reason in reasons.split()}


@pytest.mark.parametrize(
    ("name", "bases"),
    [
        ("JoinError", [p2pavg.P2PAvgError, RuntimeError]),
        ("ListenError", [p2pavg.P2PAvgError, OSError]),
        ("ShutdownError", [p2pavg.P2PAvgError, RuntimeError]),
        ("AllreduceException", [p2pavg.P2PAvgError]),
        ("MatchmakingException", [p2pavg.AllreduceException]),
        ("Reason", [str]),
        ("DiLoCoOptimizer", [torch.optim.Optimizer]),
        ("Optimizer", [torch.optim.Optimizer]),
        *((codec, [p2pavg.CompressionBase]) for codec in CODECS),
    ],
)
def test_base_classes(name, bases):
    assert all(issubclass(getattr(p2pavg, name), base) for base in bases)


def test_commands_and_their_flags():
    everywhere = {"-h", "--help", "-v", "--verbose"}
    assert {command: flags_of(command) for command in COMMANDS} == {
        command: set(flags.split()) | everywhere for command, flags in FLAGS.items()
    }


def test_the_seed_takes_hiveminds_spellings_and_flags():
    line = "dht --host_maddr 127.0.0.1:0 --identity_path id --no_relay --use_auto_relay --refresh_period 5"
    arguments = cli.parse(line.split())
    assert (arguments.host_maddrs, arguments.identity_path) == (["127.0.0.1:0"], "id")
