"""Subscribes to KV events with vLLM's decoder and prints the cached prefixes after each message.

Usage: subscriber.py VLLM_WHEEL ADDRESS
"""

import json
import sys

import msgspec
import zmq
from vllm_events import load_kv_events

kv_events = load_kv_events(sys.argv[1])
decoder = msgspec.msgpack.Decoder(kv_events.KVEventBatch)
prefixes = {}


def apply_event(event):
    match event:
        case kv_events.AllBlocksCleared():
            prefixes.clear()
        case kv_events.BlockRemoved():
            for block_hash in event.block_hashes:
                del prefixes[block_hash]
        case kv_events.BlockStored(parent_block_hash=parent_hash):
            salt, parent_tokens = prefixes[parent_hash] if parent_hash else ((event.extra_keys or [[""]])[0][0], [])
            for count, block_hash in enumerate(event.block_hashes, 1):
                prefixes[block_hash] = (salt, parent_tokens + event.token_ids[: count * event.block_size])


socket = zmq.Context().socket(zmq.SUB)
socket.connect(sys.argv[2])
socket.subscribe("kv@")
expected_sequence = None
while True:
    _topic, sequence_bytes, payload = socket.recv_multipart()
    sequence = int.from_bytes(sequence_bytes, "big")
    assert expected_sequence in (None, sequence), f"message {sequence} arrived instead of {expected_sequence}"
    expected_sequence = sequence + 1
    batch = decoder.decode(payload)
    # The decoder skips unknown fields, so also compare with what vLLM would have sent.
    expected_events = msgspec.msgpack.decode(msgspec.msgpack.encode(batch.events))
    assert msgspec.msgpack.decode(payload)[1] == expected_events, f"vLLM encodes message {sequence} differently"
    for event in batch.events:
        apply_event(event)
    print(json.dumps(list(prefixes.values())), flush=True)
