import ast
from pathlib import Path

import orchestrator


def test_type_checkers_see_the_names_that_load_on_first_use():
    tree = ast.parse(Path(orchestrator.__file__).read_text(encoding="utf-8"))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    declared = {name.asname: node.module for node in imports for name in node.names if name.asname}
    assert sorted(declared) == orchestrator.__all__
    assert {name: getattr(orchestrator, name).__module__ for name in declared} == declared
