"""Lets `verl_like.train` and its like run on the tests' shared ranks."""

import pytest

from verl_like.api import session
from verl_like.trainer.pool_sources import BorrowedPool


@pytest.fixture
def shared_workers(pool, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(session, "_kept_pool", BorrowedPool(pool(1)))
