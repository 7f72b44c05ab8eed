"""Ports of real sandboxes."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import sandtree


def test_a_tunnel_and_a_forward_reach_a_port_that_is_reversed_to_this_machine(box):
    def answer():
        with server.accept()[0] as near:
            near.sendall(near.makefile("rb").read().upper())

    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as pool:
        server.settimeout(120)
        with box.reverse(7001, local_port=server.getsockname()[1]):
            assert {port.reverse for port in box.ports() if port.port == 7001} == {True}
            with pytest.raises(sandtree.PortTakenError), box.reverse(7001):
                pass
            pool.submit(answer)
            with box.tunnel(7001) as tunnel:
                tunnel.write("there and back")
                tunnel.close_write()
                assert b"".join(iter(tunnel.read, b"")) == b"THERE AND BACK"
            pool.submit(answer)
            with box.forward(7001) as local, socket.create_connection((local.host, local.port), 120) as near:
                near.sendall(b"again")
                near.shutdown(socket.SHUT_WR)
                assert near.makefile("rb").read() == b"AGAIN"
    with pytest.raises(sandtree.PortClosedError), box.tunnel(7002):
        pass


@pytest.mark.full
def test_a_connection_survives_a_snapshot_and_a_port_a_rollback(client, labels):
    with client.create(labels=labels) as box, socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(120)
        before = box.snapshot()
        with box.reverse(7001, local_port=server.getsockname()[1]):
            for _ in range(2):
                with box.tunnel(7001) as tunnel, server.accept()[0] as near:
                    box.snapshot()
                    near.sendall(b"x")
                    assert tunnel.read() == b"x"
                    box.rollback(before)
                    with pytest.raises(sandtree.EpochEndedError):
                        tunnel.read()
