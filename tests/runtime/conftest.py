"""A driver that records launches, and PyTorch on that driver."""

import pytest

from tests.support.recording_driver import Recording


@pytest.fixture
def recording(monkeypatch):
    return Recording(monkeypatch)


@pytest.fixture
def torch(recording, monkeypatch):
    recording.take_torch(monkeypatch, torch := pytest.importorskip("torch"))
    return torch
