"""The scripts that one would write in place of the tool's route, replay and records show.

usage: plain.py route BLOCK_TOKENS QUERIES EVENTS | replay BLOCKS TRACE | show RECORDS
"""

import json
import sqlite3
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator

import msgpack  # type: ignore[import-not-found, import-untyped, unused-ignore]


def chain(parent: int, tokens: list[int], block_tokens: int) -> Iterator[int]:
    for at in range(0, len(tokens) - block_tokens + 1, block_tokens):
        parent = hash((parent, *tokens[at : at + block_tokens]))
        yield parent


def route(block_tokens: str, queries: str, events: str) -> None:
    hashes: dict[int | None, int] = {None: 0}
    with open(events, "rb") as batches:
        for batch in msgpack.Unpacker(batches):
            for event in batch[1]:
                if event["type"] == "BlockStored":
                    blocks = chain(hashes[event["parent_block_hash"]], event["token_ids"], int(block_tokens))
                    hashes.update(zip(event["block_hashes"], blocks, strict=True))
    held = set(hashes.values())
    with open(queries) as lines:
        for line in lines:
            overlap = 0
            for block in chain(0, json.loads(line)["tokens"], int(block_tokens)):
                if block not in held:
                    break
                overlap += 1
            print(json.dumps({"overlap": [overlap], "worker": 0}))


def replay(blocks: str, trace: str) -> None:
    cache: OrderedDict[int, None] = OrderedDict()
    hits, size = 0, int(blocks)
    with open(trace) as lines:
        for line in lines:
            for block in reversed(json.loads(line)["hash_ids"]):
                hits += block in cache
                cache[block] = None
                cache.move_to_end(block)
            while len(cache) > size:
                cache.popitem(last=False)
    print(hits)


def show(records: str) -> None:
    for row in sqlite3.connect(records).execute("SELECT * FROM records"):
        print(*row)


if __name__ == "__main__":
    commands: dict[str, Callable[..., None]] = {"route": route, "replay": replay, "show": show}
    commands[sys.argv[1]](*sys.argv[2:])
