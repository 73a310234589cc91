"""Prepares the package's docstrings for the reference. mkdocs.yml names this file."""

import re

import griffe

EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
JOINT_NAMES = re.compile(r"^    \w+(?:, \w+)+:", re.MULTILINE)
MADE_BY_CALLS = {"Laplace", "Monitor", "Plan", "Prediction", "Report", "ShiftReport", "Subnet"}


class ForTheReference(griffe.Extension):
    """Docstrings are written for `help`, which needs no markup."""

    def on_object(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring is None:
            return
        text = EXAMPLE.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)
        # After a plain space, the parser would take the second name for a type.
        obj.docstring.value = JOINT_NAMES.sub(lambda names: names[0].replace(", ", ",\xa0"), text)

    def on_class(self, *, cls: griffe.Class, **_: object) -> None:
        if cls.name in MADE_BY_CALLS:  # so their constructors are private
            cls.members.pop("__init__", None)
