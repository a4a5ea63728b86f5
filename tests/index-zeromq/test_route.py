"""Publishes the recorded streams as the engines do, loses batches on the way, and runs `kvloft route`."""

import json
import os
import subprocess
import tempfile
import threading
import unittest
from pathlib import Path

import msgpack
import zmq

EVENTS = Path(__file__).parent.parent / "index" / "events"
EXPECTED = [json.loads(line)["overlap"] for line in (EVENTS / "expected.jsonl").read_text().splitlines()]
END_OF_REPLAY = (-1).to_bytes(8, "big", signed=True)


def batches_of(path):
    data, batches, start = path.read_bytes(), [], 0
    unpacker = msgpack.Unpacker()
    unpacker.feed(data)
    for _ in unpacker:
        batches.append(data[start : unpacker.tell()])
        start = unpacker.tell()
    return batches


STREAMS = [batches_of(path) for path in sorted(EVENTS.glob("*.msgpack"))]


class Engine(threading.Thread):
    """Sends each of `lives` numbered from 0, except the `lost` numbers, once a subscriber has come."""

    def __init__(self, *lives, lost=(), replays=True, topic_in_replay=True):
        super().__init__()
        self.lives, self.lost = lives, lost
        self.topic = [b"kv"] if topic_in_replay else []
        self.kept, self.requests, self.stopped = [], [], threading.Event()
        # XPUB is PUB on the wire, and tells when a subscriber has come.
        self.publisher = zmq.Context.instance().socket(zmq.XPUB)
        self.replayer = zmq.Context.instance().socket(zmq.ROUTER)
        self.endpoint = f"tcp://127.0.0.1:{self.publisher.bind_to_random_port('tcp://127.0.0.1')}"
        if replays:
            self.endpoint += f"?replay={self.replayer.bind_to_random_port('tcp://127.0.0.1')}"
        self.waits_for_request = replays

    def run(self):
        while not self.stopped.is_set():
            if self.replayer.poll(5):
                self.replay()
            elif (self.requests or not self.waits_for_request) and self.has_new_subscriber():
                self.publish()

    def has_new_subscriber(self):
        return self.publisher.poll(0) and self.publisher.recv() == b"\x01"

    def close(self):
        self.stopped.set()
        if self.is_alive():
            self.join()
        self.publisher.close(linger=0)
        self.replayer.close(linger=0)

    def publish(self):
        for life in self.lives:
            self.kept = life
            for number, payload in enumerate(life):
                if number not in self.lost:
                    self.publisher.send_multipart([b"kv", number.to_bytes(8, "big"), payload])

    def replay(self):
        client, _, start = self.replayer.recv_multipart()
        self.requests.append(int.from_bytes(start, "big"))
        for number in range(self.requests[-1], len(self.kept)):
            frames = [number.to_bytes(8, "big"), self.kept[number]]
            self.replayer.send_multipart([client, b"", *self.topic, *frames])
        self.replayer.send_multipart([client, b"", *self.topic, END_OF_REPLAY, b""])


def route(*sources, options=()):
    command = [os.environ["KVLOFT"], "route", "--block-tokens", "16", "--json", "--idle", "1", *options]
    command += ["--queries", EVENTS / "queries.jsonl", *sources]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)


def overlaps(result):
    assert result.returncode == 0, result.stderr
    return [json.loads(line)["overlap"] for line in result.stdout.splitlines()]


class Route(unittest.TestCase):
    def follow(self, *engines):
        for engine in engines:
            engine.start()
            self.addCleanup(engine.close)
        return route(*(engine.endpoint for engine in engines))

    def test_lost_batches_are_replayed(self):
        late = Engine()
        late.kept = STREAMS[3]
        engines = [
            Engine(STREAMS[0], lost={3, 4, 20}),
            Engine(STREAMS[1], lost={len(STREAMS[1]) - 1}, topic_in_replay=False),
            Engine(STREAMS[2], replays=False),
            late,
        ]
        result = self.follow(*engines)
        self.assertEqual(overlaps(result), EXPECTED)
        self.assertNotIn("lost", result.stderr)
        self.assertEqual(engines[0].requests[:2], [0, 3])
        self.assertEqual(engines[1].requests, [0, len(STREAMS[1]) - 1])

    def test_without_replay_only_what_follows_a_gap_counts(self):
        gap = len(STREAMS[0]) - 10
        result = self.follow(Engine(STREAMS[0], lost={gap}, replays=False))
        self.assertIn(f"batches {gap} to {gap} are lost", result.stderr)
        with tempfile.NamedTemporaryFile() as rest:
            Path(rest.name).write_bytes(b"".join(STREAMS[0][gap + 1 :]))
            self.assertEqual(overlaps(result), overlaps(route(rest.name)))

    def test_a_restarted_engine_starts_empty(self):
        result = self.follow(Engine(STREAMS[0], STREAMS[3], replays=False))
        self.assertIn("restarted", result.stderr)
        self.assertEqual(overlaps(result), [[overlap[3]] for overlap in EXPECTED])

    def test_a_silent_replay_socket_is_an_error(self):
        engine = Engine()
        self.addCleanup(engine.close)
        result = route(engine.endpoint, options=["--timeout", "0.5"])
        self.assertEqual(result.returncode, 2)
        self.assertIn("the replay did not end", result.stderr)


if __name__ == "__main__":
    unittest.main()
