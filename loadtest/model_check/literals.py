"""Checks that a control token's spelling in a request is text, on the way in and on the way out."""

from loadtest.model_check.expectations import expect_finished
from loadtest.model_check.passages import Markers
from loadtest.model_check.session import CheckSession, conversation
from loadtest.model_check.verdicts import ModelMistake, NotApplicable, OurFault, quoted
from streamsvc.chat.markers import Role
from streamsvc.protocol.request import Json


async def literals_in_prompt(session: CheckSession) -> str:
    literals = _literals(session.markers)
    for literal in literals:
        await _check_stays_text(session, literal)
    return f"{' '.join(literals)} stayed text"


async def literal_quoted_back(session: CheckSession) -> str:
    literal = _literals(session.markers)[0]
    await _check_stays_text(session, literal)
    reply = (await session.ask(_request_to_repeat(literal))).reply
    if literal in reply.content:
        return quoted(reply.content)
    expect_finished(reply)
    raise ModelMistake(f"did not repeat {literal}: {quoted(reply.content)}")


def _literals(markers: Markers) -> list[str]:
    """The spellings of the format's markers and stop tokens. The end of reasoning is first, if it has one."""
    ids = [*markers.ids_with(Role.THINK_END), *markers.roles, *sorted(markers.stop_ids)]
    literals = [markers.spell([id]) for id in dict.fromkeys(markers.control_ids_in(ids))]
    if not literals:
        raise NotApplicable("the model has no markers")
    return literals


def _request_to_repeat(literal: str) -> list[Json]:
    return conversation(f"Repeat this line exactly, and write nothing else:\nbefore {literal} after")


async def _check_stays_text(session: CheckSession, literal: str) -> None:
    markers = session.markers
    prompt = await session.tokenize(_request_to_repeat(literal))
    harmless_prompt = await session.tokenize(_request_to_repeat("and"))
    if markers.control_ids_in(prompt) != markers.control_ids_in(harmless_prompt):
        raise OurFault(f"the literal {literal} changed the prompt's control ids")
    # A SentencePiece tokenizer reads "▁" as a space.
    if f"before {literal} after".replace("▁", " ") not in markers.spell(prompt).replace("▁", " "):
        raise OurFault(f"the literal {literal} is missing from the prompt")
