"""What earlier releases stored opens whole, and goes on as it did with them. See tests/stored/.

The fixtures of sites and of the callbacks are opened where their processes run anyway:
in tests/optim/site/gloo_program.py and tests/integrations/matrix.py.
"""

import dataclasses
import json
import logging
import pickletools
import zipfile
from pathlib import Path

import pytest

from p2pavg.diagnose.model import from_json
from tests.stored import FIXTURES, fixtures
from tests.stored.loops import LOOPS
from tests.stored.outputs import DIAGNOSES, OUTPUTS, run_command


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("name", LOOPS)
def test_a_checkpoint_goes_on_to_the_bits_that_its_release_gave(name, caplog):
    for folder, expected in fixtures(name):
        caplog.clear()
        assert LOOPS[name].resume(folder) == expected
        warnings = [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]
        said = [each for each in warnings if "checkpoint" in each or "scheduler" in each]
        has_old_default = "default" in name and folder.parent.name == "0.2.0"
        assert ["lr=0.7, momentum=0.9 from its checkpoint" in each for each in said] == [True] * has_old_default


def test_a_checkpoint_has_kept_its_config():
    loop = LOOPS["diloco-list"]
    other = dataclasses.replace(loop, options=loop.options | {"config": {"tokenizer": "words"}})
    for folder, _ in fixtures("diloco-list"):
        with pytest.raises(ValueError, match=r"tokenizer.*bytes"):
            other.resume(folder)


def test_a_pull_of_the_same_run_gives_the_same_file():
    program = OUTPUTS["pulled-model"]
    for folder, expected in fixtures("pulled-model"):
        assert program.resume(folder) == program.read(folder / "model.safetensors") == expected


def test_pickled_settings_find_their_classes():
    for folder, expected in fixtures("pickled-settings"):
        assert OUTPUTS["pickled-settings"].resume(folder) == expected


def test_no_checkpoint_depends_on_where_a_class_of_ours_is():
    files = [each for each in FIXTURES.rglob("*") if each.suffix in (".pt", ".ckpt") and each.name != "settings.pt"]
    modules = set()
    for file in filter(Path.is_file, files):
        with zipfile.ZipFile(file) as archive:
            (name,) = [each for each in archive.namelist() if each.endswith("/data.pkl")]
            found = [argument for code, argument, _ in pickletools.genops(archive.read(name)) if code.name == "GLOBAL"]
            modules |= {each.split()[0].partition(".")[0] for each in found}
    assert "torch" in modules
    assert "p2pavg" not in modules


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {way: leaf for key, each in items for way, leaf in leaves(each, (*path, key)).items()}


@pytest.mark.parametrize("name", DIAGNOSES)
def test_a_saved_diagnosis_keeps_every_value_and_is_shown(name, capsys, tmp_path):
    for folder, _ in fixtures(name):
        saved = json.loads((file := folder / "diagnosis.json").read_text())
        assert all(saved[key] for key in ("runs", "departed", "history", "findings"))
        status = int(any(each["severity"] == "error" for each in saved["findings"]))
        assert run_command("diagnose", "--from", file, "--json") == status
        assert leaves(saved).items() <= leaves(json.loads(capsys.readouterr().out)).items()
        assert run_command("diagnose", "--from", file, "--html", tmp_path / "page.html") == status
        for shown in capsys.readouterr().out, (tmp_path / "page.html").read_text():
            assert all(word in shown for word in ("paris", "tokyo", "oslo", "loss"))


@pytest.mark.parametrize("name", DIAGNOSES)
def test_a_saved_diagnosis_may_have_any_finding_or_reason_of_its_release(name):
    for folder, expected in fixtures(name):
        saved, refused = json.loads((folder / "diagnosis.json").read_text()), []
        for path, words in expected["words"].items():
            for word in words:
                try:
                    from_json(DIAGNOSES[name].with_word(saved, path, word))
                except ValueError as error:
                    refused.append(str(error))
        assert refused == []
