"""Every public name explains itself, and every example in a docstring runs."""

import doctest
import pkgutil
from collections import Counter
from importlib import import_module

import pytest

import pyfuse
from scripts import api_reference

PUBLIC = api_reference.public_names()
MEMBERS = {
    f"{name}.{member.name}": member
    for name, item in PUBLIC.items()
    if item.is_class
    for member in api_reference.public_members(item)
}
MODULES = [found.name for found in pkgutil.walk_packages(pyfuse.__path__, "pyfuse.") if "__main__" not in found.name]
DOCTESTS = {
    test.name: test
    for module in MODULES
    for test in doctest.DocTestFinder().find(import_module(module), globs={})
    if test.examples
}


def text(item):
    return item.docstring.value if item.docstring else ""


@pytest.mark.parametrize("name", DOCTESTS)
def test_the_example_runs_as_it_stands(name, tmp_path, monkeypatch, unregister):
    monkeypatch.chdir(tmp_path)
    test, failures = DOCTESTS[name], []
    test.globs = {"__name__": "__main__"}
    doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test, out=failures.append)
    if failures:
        pytest.fail(failures[0], pytrace=False)


def test_every_public_name_has_a_docstring_of_its_own():
    # A layer's or a loss's own docstring describes its `forward`.
    items = {name: item for name, item in (PUBLIC | MEMBERS).items() if item.name != "forward"}
    assert [name for name, item in items.items() if not text(item)] == []
    assert [shared for shared, count in Counter(map(text, PUBLIC.values())).items() if count > 1] == []


def test_every_public_function_and_class_has_an_example_that_shows_a_result():
    shown = {name: doctest.DocTestParser().get_examples(text(item)) for name, item in PUBLIC.items()}
    lacking = [name for name, examples in shown.items() if not any(example.want for example in examples)]
    assert [name for name in lacking if not PUBLIC[name].is_attribute] == []


def test_public_signatures_show_every_keyword():
    callables = [name for name, item in (PUBLIC | MEMBERS).items() if "parameters" in dir(item)]
    assert len(callables) > 50
    assert [name for name in callables if takes_any_keyword(name)] == []


def takes_any_keyword(name):
    parameters = (PUBLIC | MEMBERS)[name].parameters
    return any(parameter.kind.name == "var_keyword" for parameter in parameters)


def test_the_api_reference_is_current():
    current = api_reference.PAGE.read_text(encoding="utf-8") == api_reference.page()
    assert current, "run: python -m scripts.api_reference"
