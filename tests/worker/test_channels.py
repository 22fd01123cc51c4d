import os
import socket
from pathlib import Path

import pytest
import zmq

from shardline.kernels.batch import Limits
from shardline.model.rope import RopeOverride
from shardline.worker.channels import Channels, Network, Stopped
from shardline.worker.stage import Stage, StageSpec


def over_tcp(keys):
    return Channels(Network(host="127.0.0.1", keys=keys))


def test_tcp_takes_messages_only_from_holders_of_the_keys():
    keys = zmq.curve_keypair()
    ours, friend, stranger = over_tcp(keys), over_tcp(keys), over_tcp(zmq.curve_keypair())
    keyless = Channels(Network())
    inbox = ours.inbox(str)
    stranger.outbox(inbox.address).send("wrong keys")
    keyless.outbox(inbox.address).send("no keys")
    friend.outbox(inbox.address).send("right keys")
    assert inbox.receive() == "right keys"
    assert inbox.drain(500) == []
    for channels in (ours, friend, stranger, keyless):
        channels.close()


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_tcp_works_over_ipv6():
    channels = Channels(Network(host="::1", keys=zmq.curve_keypair()))
    inbox = channels.inbox(str)
    channels.outbox(inbox.address).send("here")
    assert inbox.drain(10_000) == ["here"]
    channels.close()


def test_sending_never_waits_for_a_reader_and_keeps_order(tmp_path_factory):
    channels = Channels(Network(str(tmp_path_factory.mktemp("s"))))
    inbox = channels.inbox(int)
    outbox = channels.outbox(inbox.address)
    for number in range(20_000):
        outbox.send(number)
    assert [inbox.receive() for _ in range(20_000)] == list(range(20_000))
    channels.stop()
    with pytest.raises(Stopped):
        inbox.receive()
    channels.close()


def test_a_gpu_stage_keeps_nccl_to_the_network_that_it_listens_on(monkeypatch):
    monkeypatch.setattr(os, "environ", {"NCCL_CONF_FILE": os.devnull})
    limits = Limits(1, 1, 1, 1, 1)
    stage = Stage(StageSpec(Path(), RopeOverride(), limits, 0, True, range(1), "CUDA0", 1))
    stage.open(Network(host="127.0.0.1", keys=zmq.curve_keypair()))
    stage.stop()
    assert os.environ["NCCL_SOCKET_IFNAME"] == "=lo"
