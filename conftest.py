"""Runs each docstring's example in a temporary directory, since some of them write files."""

import pytest


@pytest.fixture(autouse=True)
def _doctest_directory(request, tmp_path_factory, monkeypatch):
    if isinstance(request.node, pytest.DoctestItem):
        monkeypatch.chdir(tmp_path_factory.mktemp("doctest"))
