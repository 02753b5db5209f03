"""The rule for an object's members. Any may be optional, and commas go between those that are written."""

from typing import NamedTuple

from streamsvc.chat.grammar.lark import EMPTY, LarkBuilder, Rule


class MemberRule(NamedTuple):
    pair: Rule  # the key and its value
    required: bool
    repeats: bool = False


class _MemberRun(NamedTuple):
    """The rules for some consecutive members. The first member that is written has no comma."""

    after_brace: Rule  # one or more of them, when none was written before
    after_member: Rule  # any of them, each with its comma
    may_be_empty: bool


def members_rule(lark: LarkBuilder, members: list[MemberRule], comma: Rule | str) -> Rule:
    """What stands between the braces."""
    if not members:
        return EMPTY
    run = _member_run(lark, members, comma)
    return lark.optional(run.after_brace) if run.may_be_empty else run.after_brace


def _member_run(lark: LarkBuilder, members: list[MemberRule], comma: Rule | str) -> _MemberRun:
    """It splits the members in halves, since llguidance's stack overflows on a long chain of rules."""
    if len(members) == 1:
        return _single_member_run(lark, members[0], comma)
    middle = len(members) // 2
    first = _member_run(lark, members[:middle], comma)
    second = _member_run(lark, members[middle:], comma)
    after_brace = [lark.sequence(first.after_brace, second.after_member)]
    if first.may_be_empty:
        after_brace.append(second.after_brace)
    return _MemberRun(
        after_brace=lark.define(lark.choice(after_brace)),
        after_member=lark.define(lark.sequence(first.after_member, second.after_member)),
        may_be_empty=first.may_be_empty and second.may_be_empty,
    )


def _single_member_run(lark: LarkBuilder, member: MemberRule, comma: Rule | str) -> _MemberRun:
    pair = member.pair
    if member.repeats:
        more_pairs = lark.repeat(comma, pair)
        return _MemberRun(lark.sequence(pair, more_pairs), more_pairs, may_be_empty=True)
    if member.required:
        return _MemberRun(pair, lark.sequence(comma, pair), may_be_empty=False)
    return _MemberRun(pair, lark.define(lark.optional(comma, pair)), may_be_empty=True)
