"""Ray's private names: each one still exists and does its job, and one file holds them all."""

import inspect
import re

import psutil
from ray._private import node, services, utils

from support.runs import ROOT
from verl_like.controller import ray_private


def test_the_note_of_a_started_cluster_is_read(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    assert ray_private.noted_address() is None
    (tmp_path / "ray").mkdir()
    utils.write_ray_address("127.0.0.1:1234")
    assert ray_private.noted_address() == "127.0.0.1:1234"


def test_the_embedded_cluster_and_its_raylet_are_recognised(cluster):
    assert ray_private.is_embedded() is True
    assert psutil.Process(ray_private.raylet_pid()).name() == "raylet"


def test_ray_still_reads_the_switch_for_the_loopback():
    with ray_private.on_loopback():
        assert services.ray_constants.ENABLE_RAY_CLUSTER is False
    assert "ray_constants.ENABLE_RAY_CLUSTER" in inspect.getsource(services.get_node_ip_address)


def test_ray_still_starts_its_api_server_by_the_method_that_is_replaced():
    original = node.Node.start_api_server
    with ray_private.without_api_server():
        assert node.Node.start_api_server is not original
    assert node.Node.start_api_server is original
    assert "self.start_api_server(" in inspect.getsource(node.Node.start_head_processes)


def test_no_other_file_touches_them():
    private = re.compile(r"\bray(\.\w+)*\._|from ray\S* import .*\b_")
    files = [path.name for path in (ROOT / "verl_like").rglob("*.py") if private.search(path.read_text())]
    assert files == ["ray_private.py"]
