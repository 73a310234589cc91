"""Checks that many tests share: that a call is refused, and how often a function is called."""

import pytest

import subnetlap as sl


def refused(*words, error=sl.SubnetlapError):
    """An error whose message matches all of `words`, in any order."""
    return pytest.raises(error, match="(?s)" + "".join(f"(?=.*{word})" for word in words))


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or original(*args))
    return calls
