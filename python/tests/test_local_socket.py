"""Finding the machine's own daemon. `make test-server` covers this with a real one."""

import json
import os

import pytest

from sandtree import UnreachableError, _config


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A machine whose daemon has a socket, and a user with no daemon of their own."""
    monkeypatch.delenv("SANDTREE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setattr(_config, "_SYSTEM_HOME", tmp_path / "system")
    monkeypatch.setattr(_config, "_SYSTEM_SOCKET", tmp_path / "daemon.sock")
    (tmp_path / "daemon.sock").touch()
    return tmp_path


def publish(home, token):
    home.mkdir(parents=True)
    (home / "client.json").write_text(json.dumps({"url": "http://127.0.0.1:9", "token": token}))


def test_the_socket_is_used_with_no_token(machine):
    endpoint = _config.find(None, None)
    assert (endpoint.url, endpoint.metadata) == (f"unix://{machine}/daemon.sock", ())


def test_a_home_that_was_asked_for_never_falls_back_to_it(machine, monkeypatch):
    monkeypatch.setenv("SANDTREE_HOME", str(machine / "other"))
    with pytest.raises(UnreachableError):
        _config.find(None, None)


@pytest.mark.parametrize(("uid", "token"), [(0, "system"), (1000, "")])
def test_only_root_reads_the_systems_home_and_a_home_of_ones_own_comes_first(machine, monkeypatch, uid, token):
    monkeypatch.setattr(os, "geteuid", lambda: uid)
    publish(machine / "system", "system")
    assert _config.find(None, None).token == token
    publish(machine / "user/.sandtree", "own")
    assert _config.find(None, None).token == "own"
