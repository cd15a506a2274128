"""The versions that users may have, and those that development pins."""

import re
import tomllib

from packaging.requirements import Requirement

from tests.support import REPOSITORY

TEXT = (REPOSITORY / "pyproject.toml").read_text()
PROJECT = tomllib.loads(TEXT)["project"]
WANTED = [*PROJECT["dependencies"], *(each for extra in PROJECT["optional-dependencies"].values() for each in extra)]
PINS = dict(re.findall(r"^([\w.-]+)==(\S+)", (REPOSITORY / "constraints.txt").read_text(), re.MULTILINE))


def test_an_upper_bound_names_what_breaks():
    capped = [
        each for each in WANTED if any(bound.operator not in (">=", "!=") for bound in Requirement(each).specifier)
    ]
    assert [each for each in capped if f'"{each}", # ' not in TEXT] == []
    assert "torch" not in {Requirement(each).name for each in capped}


def test_development_pins_versions_that_users_may_have():
    pinned = [each for each in map(Requirement, WANTED) if each.name in PINS]
    assert pinned and [each.name for each in pinned if PINS[each.name] not in each.specifier] == []


def test_the_docs_promise_the_pythons_that_install():
    promise = f"Python {PROJECT['requires-python'].removeprefix('>=')} or newer"
    assert all(promise in (REPOSITORY / page).read_text() for page in ("README.md", "docs/guide/installing.md"))
