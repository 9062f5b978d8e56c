"""Other libraries' private parts are used only in p2pavg/internals/, which tries them and bounds their releases."""

import ast
import re
import tomllib
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import _common_utils as fsdp
from torch.optim.optimizer import register_optimizer_step_post_hook

import p2pavg
from p2pavg.internals import python
from p2pavg.internals import torch as internals
from p2pavg.optim.site.tensors import contents, is_plain

PACKAGE = Path(p2pavg.__file__).parent
PRIVATE = re.compile(r"_[A-Za-z]\w*")
DOCUMENTED = {"_replace", "_asdict", "_fields", "_make", "_thread"}  # a named tuple's, and a standard module
BY_OTHER_NAMES = {"currentframe", "f_back", "f_locals", "get_referrers", "fit_loop", "profile_hook_step"}


def defined_in(nodes):
    for node in nodes:
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                yield name
            case ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                yield name


def used_in(nodes):
    """Attributes, what is imported from other packages, and strings that could name an attribute."""
    for node in nodes:
        match node:
            case ast.Attribute(_, "__class__", ast.Store()):
                yield "_swapped_class"
            case ast.Attribute(_, name) | ast.Constant(str(name)) if not name.startswith("_p2pavg"):
                yield name
            case ast.Import(names) | ast.ImportFrom(_, names):
                paths = [f"{getattr(node, 'module', '')}.{each.name}".strip(".").split(".") for each in names]
                yield from (part for path in paths if path[0] != "p2pavg" for part in path)


def find_borrowed(sources):
    """Private names that no file outside internals/ defines, or that one inside borrows and this one doesn't define."""
    trees = {name: list(ast.walk(ast.parse(text))) for name, text in sources.items()}
    used, defined = ({name: set(find(tree)) for name, tree in trees.items()} for find in (used_in, defined_in))
    outside = [file for file in trees if not file.startswith("internals/")]
    borrowed = {name for file in trees.keys() - outside for name in used[file] - defined[file]}
    own = {name for file in outside for name in defined[file]} - borrowed
    return {
        f"{file}: {name}"
        for file in outside
        for name in used[file] - own - defined[file] - DOCUMENTED
        if PRIVATE.fullmatch(name) or name in BY_OTHER_NAMES
    }


def test_no_other_file_touches_a_private_name_of_another_library():
    assert not find_borrowed({str(each.relative_to(PACKAGE)): each.read_text() for each in PACKAGE.rglob("*.py")})


@pytest.mark.parametrize(
    "line",
    [
        "module._buffers",
        "sys._getframe(1)",
        "inspect.currentframe()",
        "token._queue.lock = None",
        "vars(optimizer)['_opt_called'] = True",
        "from nacl._sodium import lib",
        "import torch._dynamo",
        "scheduler.__class__ = Other",
    ],
)
def test_each_way_to_do_so_is_noticed(line):
    sources = {"internals/torch.py": "module._buffers", "own.py": "self._buffers = self._service = 1"}
    assert len(find_borrowed(sources | {"user.py": f"dht._service\n{line}"})) == 1


def test_the_package_admits_only_the_releases_that_each_file_names():
    project = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["project"]
    extras = [each for extra in project["optional-dependencies"].values() for each in extra]
    for file in (PACKAGE / "internals").glob("[a-z]*.py"):
        (releases,) = re.findall(r'^RELEASES = "(.*,<.*)"', file.read_text(), re.MULTILINE)
        assert file.stem + releases in [*project["dependencies"], *extras, "python" + project["requires-python"]]


@pytest.mark.parametrize(
    ("owner", "name", "changed", "part"),
    [
        (torch.amp.GradScaler, "step", lambda _, optimizer: not optimizer.step(), "_step_supports_amp_scaling"),
        (internals, "_overflows", lambda *_: [], "_per_optimizer_states"),
        (torch.optim.lr_scheduler.LRScheduler, "__init__", lambda *_: None, "_wrapped_by_lr_sched"),
        (torch.optim.Optimizer, "profile_hook_step", None, "profile_hook_step"),
        (torch.nn.Module, "register_buffer", lambda *_: None, "_buffers"),
        (torch.Tensor, "_version", 0, "_version"),
        (torch.Tensor, "_version", None, "_version"),
    ],
)
def test_an_optimizer_refuses_a_torch_that_has_changed(owner, name, changed, part):
    inner = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    said = rf"{part}.*, which torch {re.escape(torch.__version__)} has changed\. Install 'torch>=2"
    internals.check.cache_clear()
    with mock.patch.object(owner, name, changed), pytest.raises(RuntimeError, match=said):
        p2pavg.DiLoCoOptimizer(dht=None, run_id="run", batch_size=1, num_inner_steps=1, inner_optimizer=inner)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.device("meta")])
def test_the_trial_passes_in_any_mode_and_leaves_no_trace(mode):
    internals.check.cache_clear()
    before = torch.get_rng_state()
    with mode(), register_optimizer_step_post_hook(hook := mock.Mock()):
        internals.check()
    assert (torch.equal(before, torch.get_rng_state()), hook.called) == (True, False)


def test_a_python_whose_futures_have_changed_is_refused():
    said = r"Future\._state, which python 3\.\S+ has changed"
    with mock.patch("concurrent.futures.Future.cancel", return_value=True), pytest.raises(RuntimeError, match=said):
        python.check()


def test_torchs_wrappers_have_the_names_that_are_looked_for():
    """They take seconds to import, so the trial before training leaves them out."""
    wrappers = [torch.compile(torch.nn.ReLU(), backend="eager"), checkpoint_wrapper(torch.nn.ReLU())]
    names = [name for each in wrappers for name, _ in each.named_children()]
    assert (*names, fsdp.FSDP_WRAPPED_MODULE) == internals.WRAPPED
    parameter = torch.nn.Parameter(torch.zeros(1))
    assert not internals.is_fsdp1(parameter)
    fsdp._set_fsdp_flattened(parameter)
    assert internals.is_fsdp1(parameter)


def test_a_subclass_is_read_past_its_overrides_and_a_wrapper_is_not_plain():
    class Guarded(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            assert function is not torch.Tensor.detach
            return super().__torch_function__(function, types, args, kwargs)

    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            raise NotImplementedError

    (plain,) = contents(torch.ones(2, requires_grad=True).as_subclass(Guarded))
    assert (type(plain), plain.requires_grad, plain.tolist()) == (torch.Tensor, False, [1, 1])
    assert not is_plain(torch.Tensor._make_wrapper_subclass(Wrapper, (2,)))
