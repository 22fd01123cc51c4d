import pytest
import zmq

from shardline.worker.channels import Channels, Network, Stopped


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
