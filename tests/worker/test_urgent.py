"""A step that the next one waits for stays with the thread that launches it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from shardline.kernels.batch import Batch, Outputs
from shardline.model.shard import Pending
from shardline.worker.channels import Channels, Network, Stopped
from shardline.worker.loop import StageLoop
from shardline.worker.wire import Step


@pytest.mark.parametrize("urgent", [False, True])
def test_who_waits_for_the_device(urgent, tmp_path):
    channels, seen = Channels(Network(str(tmp_path))), {}
    inbox = channels.inbox(Step)

    def upload(batch):
        seen["launcher"], seen["spins"] = threading.get_ident(), batch.urgent

    def outputs():
        seen["waiter"] = threading.get_ident()
        return Outputs(np.int32([7]), {})

    def send(reply):
        seen["tokens"] = reply.result.tokens
        channels.stop()

    shard = SimpleNamespace(
        backend=SimpleNamespace(upload=upload, memory_bytes=lambda: 0),
        forwards=[],
        drafts_in_own_pages=False,
        run=lambda frame: None,
        results=lambda frame: Pending(outputs, None),
    )
    step = Step.of(Batch(np.int32([1])), [])
    channels.outbox(inbox.address).send(msgspec.structs.replace(step, urgent=urgent))
    loop = StageLoop(0, shard, SimpleNamespace(send=send), None, None)
    with ThreadPoolExecutor(2) as threads, pytest.raises(Stopped):
        threads.submit(loop.reply)
        threads.submit(loop.launch, inbox).result(30)
    channels.close()
    assert (seen["tokens"], seen["spins"]) == ([7], urgent)
    assert (seen["waiter"] == seen["launcher"]) == urgent
