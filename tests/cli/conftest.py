import numpy as np
import pytest


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Timestamps a second apart, and targets far from zero."""
    seconds = np.arange(80.0)
    labels = np.where(seconds < 40, "early", "late")
    np.savez(
        tmp_path / "data.npz", X=1.7e9 + seconds, y=1e6 + 50 * np.sin(seconds / 20), label=labels
    )
    monkeypatch.chdir(tmp_path)
    return tmp_path
