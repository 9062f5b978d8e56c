import ast
from pathlib import Path

import pytest

import p2pavg


def test_every_export_resolves_and_is_visible_to_type_checkers():
    imports = [
        node for node in ast.walk(ast.parse(Path(p2pavg.__file__).read_text())) if isinstance(node, ast.ImportFrom)
    ]
    typed = {alias.name for node in imports for alias in node.names if alias.asname == alias.name}
    assert typed == set(p2pavg.__all__) <= set(dir(p2pavg))
    assert all(getattr(p2pavg, name) is not None for name in typed)


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="has no attribute 'Averager'"):
        _ = p2pavg.Averager
