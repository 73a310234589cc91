"""Each public function has an example in its docstring, which runs, and real types."""

import doctest
import inspect
import typing

import matplotlib
import pytest
import torch
from torch import nn

import subnetlap as sl
from tests.helpers.manuals import MODULES

PUBLIC = {
    f"{module.__name__}.{name}": item
    for module in [sl, *(getattr(sl, name) for name in MODULES)]
    for name in module.__all__
    if callable(item := getattr(module, name))
    and not (inspect.isclass(item) and issubclass(item, Exception))
}


def functions_of(item):
    if not inspect.isclass(item):
        return [item]
    if issubclass(item, nn.Module) or item.__module__.endswith(("backends", "custom")):
        return []  # these implement another library's methods, or only describe them
    return [each for name, each in inspect.getmembers(item, inspect.isroutine) if name[0] != "_"]


@pytest.mark.filterwarnings("ignore::subnetlap.SubnetlapWarning")
@pytest.mark.parametrize("name", PUBLIC)
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    item, namespace = PUBLIC[name], {"torch": torch, "nn": nn, "sl": sl}
    functions = functions_of(item)
    assert [each.__name__ for each in functions or [item] if ">>>" not in each.__doc__] == []
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
    for each in dict.fromkeys([item, *functions]):  # a method's example goes on from its class's
        test = doctest.DocTestParser().get_doctest(each.__doc__, namespace, name, None, 0)
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            assert runner.run(test, clear_globs=False).failed == 0
        namespace = test.globs if each is item else namespace


def test_no_public_argument_is_typed_any():
    vague = [
        f"{function.__qualname__}: {argument}"
        for item in PUBLIC.values()
        for function in functions_of(item)
        for argument, kind in function.__annotations__.items()
        if kind is typing.Any
    ]
    assert vague == []
