"""What the source imports. An import inside a function or under `TYPE_CHECKING` counts like any other."""

import ast
import importlib.metadata
import re
import sys
import tomllib
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

ROOT = Path(__file__).parents[1]
PACKAGES = ("core", "storage", "adapters")
EXTRA_OF = {
    "adapters/tracing/*.py": "otel",
    "adapters/models/pydantic_model/*.py": "pydantic-ai",
    "adapters/mcp/*.py": "mcp",
    "adapters/frameworks/openai_agents/*.py": "openai-agents",
    "adapters/models/anthropic_*.py": "anthropic",
    "adapters/frameworks/pydantic_ai/*.py": "pydantic-ai",
    "adapters/frameworks/langgraph/*.py": "langgraph",
}
"""The files that may also import what an extra installs."""

installers = cache(importlib.metadata.packages_distributions)


def project_name(requirement):
    name = re.match(r"[\w.-]+", requirement)[0]
    return re.sub(r"[_.]", "-", name).lower()


def declared_for(path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = list(project["dependencies"])
    for pattern, extra in EXTRA_OF.items():
        if path.match(pattern):
            requirements += project["optional-dependencies"][extra]
    return set(map(project_name, requirements))


def outside_imports(path):
    modules = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules.add(node.module)
    return {module for module in modules if module.split(".")[0] not in {"perdure", *sys.stdlib_module_names}}


@cache
def distribution_of(module):
    """The installed project that has this module's file. Several can share one top-level name, as LangGraph's do."""
    stem = module.replace(".", "/")
    for name in installers().get(module.split(".")[0], ()):
        files = map(str, importlib.metadata.files(name))
        if any(file.startswith((f"{stem}.", f"{stem}/")) for file in files):
            return project_name(name)
    return None


def test_every_imported_package_is_declared():
    paths = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    assert paths
    undeclared = [
        f"{path.relative_to(ROOT)} imports {module}, from {distribution_of(module)}"
        for path in paths
        for module in outside_imports(path)
        if distribution_of(module) not in declared_for(path)
    ]
    assert undeclared == []


def test_no_modules_import_each_other_even_for_types_or_inside_a_function():
    graph = grimp.build_graph("perdure.core", "perdure.storage", "perdure.adapters", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)  # a cycle raises, and is named
