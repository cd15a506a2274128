"""The rules, and how to break one in this process without touching a file."""

import ast
import importlib
import inspect
import tomllib
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path

from tests.support import REPOSITORY


@dataclass(frozen=True)
class Rule:
    """One row of a table. Either `test` must fail, or else some seed of the simulator."""

    name: str
    file: str  # under dipaco/
    old: str  # text that occurs once in it, inside a function
    new: str
    test: str | None = None  # under tests/
    breaks: str | None = None  # the `Promise` that the failure must name
    seed: int = 0  # where the search starts. If a change to the node moves the seed that notices, it goes on
    cheat_seed: int | None = None  # likewise for a second search, among the seeds with cheats

    def change(self):
        """Return the function, and the code that breaks it. Raises `LookupError` if the change no longer applies."""
        path = REPOSITORY / "dipaco" / self.file
        source = path.read_text()
        if (count := source.count(self.old)) != 1:
            raise LookupError(f"dipaco/{self.file} has {self.old!r} {count} times")
        line = source.count("\n", 0, source.index(self.old)) + 1
        names = _names_around(line, ast.parse(source))
        module = importlib.import_module(f"dipaco.{self.file.removesuffix('.py').replace('/', '.')}")
        code = compile(source.replace(self.old, self.new), path, "exec")
        return _function_in(reduce(inspect.getattr_static, names, module)), reduce(_code_in, names, code)


def rules():
    tables = (tomllib.loads(file.read_text()) for file in sorted(Path(__file__).parent.glob("*.toml")))
    return [Rule(name, **row) for table in tables for name, row in table.items()]


def _names_around(line, scope):
    """Return the names that lead to the function or method that has this line."""
    for node in (each for each in scope.body if each.lineno <= line <= each.end_lineno):
        if isinstance(node, ast.ClassDef):
            return [node.name, *_names_around(line, node)]
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            return [node.name]
    raise LookupError(f"line {line} is in no function")


def _function_in(member):
    if isinstance(member, property | cached_property):
        return member.fget if isinstance(member, property) else member.func
    return inspect.unwrap(member)


def _code_in(code, name):
    return next(each for each in code.co_consts if inspect.iscode(each) and each.co_name == name)
