"""The log's writer, on pipes that are slow, unread or closed."""

import logging
import os
import random

import pytest

from shardline.gateway.metrics.log_writer import BACKLOG_BYTES, LogWriter
from tests.support.server import wait_for


def write(writer, message, *values):
    writer.handle(logging.LogRecord("test", logging.INFO, "", 0, message, values, None))


@pytest.mark.parametrize("blocking", [True, False])
def test_each_line_arrives_whole_and_in_order_or_is_counted(blocking):
    rng, (source, sink) = random.Random(0), os.pipe()
    os.set_blocking(sink, blocking)
    writer = LogWriter(sink)
    lines = [f"{number} é{'x' * rng.randrange(9000)}" for number in range(BACKLOG_BYTES // 2000)]
    for line in lines:
        write(writer, line)
    assert 0 < writer.dropped < len(lines)

    arrived = []
    with open(source, encoding="utf-8") as pipe:
        while not (line := pipe.readline()).startswith("Dropped"):
            arrived.append(line.removesuffix("\n"))
    assert line.startswith(f"Dropped {writer.dropped} log lines")
    rest = iter(lines)
    assert all(line in rest for line in arrived) and len(arrived) + writer.dropped == len(lines)
    os.close(sink)


def test_a_reader_that_has_left_costs_only_the_lines():
    source, sink = os.pipe()
    os.close(source)
    writer = LogWriter(sink)
    write(writer, "a file's name: \udcff")
    write(writer, "%d", "no number")
    wait_for(lambda: writer.dropped == 2, "both lines to be dropped", timeout=10)
    os.close(sink)
