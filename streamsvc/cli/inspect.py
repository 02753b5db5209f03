"""`streamsvc inspect`: the ids that the engine would get, one a line."""

import sys
from argparse import Namespace
from pathlib import Path

from streamsvc.cli.terminal import styled
from streamsvc.pipeline.model_files import CodecOptions, ModelFiles
from streamsvc.protocol.request import parse_request
from streamsvc.protocol.text import decode_json


def run(args: Namespace) -> None:
    body = sys.stdin.buffer.read() if args.request == "-" else Path(args.request).read_bytes()
    request = parse_request(decode_json(body))
    codec = ModelFiles.find(args.model, with_code=args.trust_remote_code).load_codec(
        CodecOptions(args.format, args.chat_template, args.reasoning_in_content, args.trust_remote_code)
    )
    ids, vocabulary = codec.encode(request).ids, codec.vocabulary
    for id in ids:
        if id in vocabulary.control_ids:
            shown = styled(f"⟦{vocabulary.spell([id])}⟧", "control")
        else:  # quoted, so that no text can pass for a control token; half a character shows as bytes
            shown = repr(vocabulary.texts[id] or vocabulary.bytes[id])
        print(f"{id:>7}  {shown}")
    control = sum(id in vocabulary.control_ids for id in ids)
    print(f"{len(ids)} tokens, {control} of them control; format {codec.format.name}")
