"""Workers and comparisons on a real Ray cluster."""

import socket
import subprocess
import sys
import tempfile

import pytest
from helpers.processes import environment
from helpers.runs import train

import surefoot as sf


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="needs a network namespace")
def test_a_cluster_gives_the_local_result_and_survives_the_loss_of_a_node(tmp_path):
    from two_nodes import ISOLATED, can_isolate

    if not can_isolate():
        pytest.skip("Ray is only started in a network namespace, and this machine allows none")
    with tempfile.TemporaryDirectory() as short:  # Ray's sockets need a short path.
        command = [*ISOLATED, sys.executable, "-m", "helpers.on_ray", tmp_path, short]
        done = subprocess.run(
            command, env=environment(), capture_output=True, text=True, timeout=300
        )
    assert "All held." in done.stdout, done.stdout + done.stderr


def test_a_wrong_address_is_refused_at_once():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(sf.SettingError, match=r"Cannot join.*ray start --head"):
            train("CartPole-v1", ray=f"127.0.0.1:{unheard.getsockname()[1]}")
    with pytest.raises(sf.SettingError, match="HOST:PORT"):
        train("CartPole-v1", ray="my cluster")


def test_ray_client_is_refused_by_name(monkeypatch):
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("It tried to connect."))
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"ray://127.0.0.1:{unheard.getsockname()[1]}"
        monkeypatch.setenv("RAY_ADDRESS", address)
        for given in (address, "auto"):
            with pytest.raises(sf.SettingError, match=r"Ray Client.*on a node"):
                train("CartPole-v1", ray=given)
