"""Which files a module imports from its own package, found without running any of them."""

import ast
import functools
import importlib.util
from pathlib import Path


@functools.cache
def _imported_names(file: Path, package: str) -> frozenset[str]:
    """Anywhere in the file. `from a import b` gives "a.b", whether or not b is a module."""
    names: set[str] = set()
    for node in ast.walk(ast.parse(file.read_bytes(), file)):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names.update(f"{base}.{alias.name}" for alias in node.names)
    return frozenset(names)


def imported_files(module: str) -> dict[str, Path]:
    """By module name: `module`, and all of its top-level package that it imports, directly or not."""
    top = module.partition(".")[0]
    spec = importlib.util.find_spec(top)
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError(f"no package named {top!r}", name=top)
    root = Path(spec.submodule_search_locations[0])
    files, seen, pending = {}, set(), [module]
    while pending:
        name = pending.pop()
        first, *rest = name.split(".")
        if first != top or name in seen:
            continue
        seen.add(name)
        path, parent = root.joinpath(*rest), name.rpartition(".")[0]
        pending.append(parent)  # Importing a module runs the packages above it.
        for file, package in ((path / "__init__.py", name), (path.with_suffix(".py"), parent)):
            if file.is_file():
                files[name] = file
                pending.extend(_imported_names(file, package))
                break
    return files
