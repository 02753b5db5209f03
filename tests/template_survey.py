"""Try a folder of chat templates: each must give the reference's ids, or be refused at load with a cause.

    python -m tests.template_survey FOLDER

Each template gets a tiny tokenizer whose control tokens are the markup that the reference renders.
"""

import json
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

from streamsvc import ChatCodec, LoadError, RequestError
from tests.families import assistant, call, result, system, tool, user
from tests.tiny import write_tokenizer

MARKUP = re.compile(r"<[|｜][^<>\s]*[|｜]>|<\|\w+>|<\w+\|>|</?[\w:]+>|\[/?[A-Z_]+\]|\[gMASK\]")
NO_TOKENS = ("</function>", "</parameter>", "<city>", "</city>", "<days>", "</days>")


def conversations(x):
    """Each with its tools. `x` goes into every text."""
    arguments = {"city": f"Paris{x}", "days": 2}
    calling = assistant("", call(arguments, "abcdefghi"), reasoning_content=f"Look it up{x}.")
    loop = [user(f"Weather?{x}"), calling, result(f"Sunny{x}", "abcdefghi") | {"name": "get_weather"}]
    yield [user(f"Hello{x}")], None
    yield [system(f"Be brief{x}."), user(f"1 + 1?{x}"), assistant(f"2{x}"), user(f"Sure?{x}")], None
    yield [user(f"Why?{x}"), assistant(f"So{x}.", reasoning_content=f"Hm{x}."), user("Oh.")], None
    for messages in (loop[:1], loop, [*loop, assistant(f"It is sunny{x}."), user("Thanks.")]):
        yield messages, [tool(description=f"Gives it{x}.")]


def reference(tokenizer, messages, tools, **options):
    try:
        return tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, **options)
    except Exception:
        return None


def survey(source, folder):
    tokenizer = write_tokenizer(folder, ["<BOS>", "<EOS>"], template=source)
    rendered = [reference(tokenizer, *case, tokenize=False) or "" for case in conversations("")]
    whole = [token for token in MARKUP.findall(source) if "{" not in token]
    added = sorted(set(MARKUP.findall("".join(rendered)) + whole) - {"<BOS>", "<EOS>", *NO_TOKENS})
    tokenizer = write_tokenizer(folder, ["<BOS>", "<EOS>", *added], template=source)
    try:
        codec = ChatCodec(folder)
    except LoadError as error:
        return "refused", str(error)
    detected = codec.format
    control, notes = set(tokenizer.get_added_vocab().values()), Counter()
    for (messages, tools), (hostile, hostile_tools) in zip(
        conversations(""), conversations("".join(added)), strict=True
    ):
        try:
            ids = codec.encode(messages, tools=tools).ids
        except RequestError as error:
            if error.code != "tools_not_supported":
                if reference(tokenizer, messages, tools, tokenize=False):
                    return "WRONG", f"refuses what the reference renders: {error}"
                notes["refused as the reference does"] += 1
                continue
            notes["tools refused"] += 1
            tools = hostile_tools = None
            try:
                ids = codec.encode(messages).ids
            except RequestError:
                continue
        attacked = codec.encode(hostile, tools=hostile_tools).ids
        if [id for id in attacked if id in control] != [id for id in ids if id in control]:
            return "WRONG", "request text changed the control ids"
        as_text = json.loads(json.dumps(messages))
        for made in (made for message in as_text for made in message.get("tool_calls", [])):
            made["function"]["arguments"] = json.dumps(made["function"]["arguments"])
        if ids not in [
            reference(tokenizer, given, tools, return_dict=False) for given in (messages, as_text)
        ]:
            # A repair is allowed only where the reference raises, or loses a text that we keep.
            text = reference(tokenizer, messages, tools, tokenize=False) or ""
            texts = [message["content"] or "Paris" for message in messages]
            texts += [thought for thought in ("Look it up.", "Hm.") if thought in tokenizer.decode(ids)]
            if all(sent in text for sent in texts):
                return "WRONG", f"renders {tokenizer.decode(ids)!r}, not {text!r}"
            notes["repaired"] += 1
    return "renders", f"format {detected}" + "".join(f", {count} {note}" for note, count in notes.items())


def main(templates):
    verdicts = Counter()
    for path in sorted(Path(templates).glob("*.jinja")):
        with tempfile.TemporaryDirectory() as folder:
            verdict, detail = survey(path.read_text(), Path(folder))
        verdicts[verdict] += 1
        print(f"{verdict:8} {path.stem}: {detail}")
    print(dict(verdicts))
    sys.exit(bool(verdicts["WRONG"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
