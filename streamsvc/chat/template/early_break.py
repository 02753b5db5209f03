"""Ends a template's loops once they can do no more.

Gemma 4's looks for each message's neighbour by scanning all the others, with a flag in place of `break`.
That takes seconds for a thousand messages.
"""

from jinja2 import nodes


def break_idle_loops(tree: nodes.Template) -> None:
    for loop in tree.find_all(nodes.For):
        if (idle := _idle_from_here_on(loop)) is not None:
            loop.body.insert(0, nodes.If(idle, [nodes.Break()], [], []))


def _idle_from_here_on(loop: nodes.For) -> nodes.Expr | None:
    """A test under which the body does nothing, and so can't change the test's result either."""
    match loop:
        case nodes.For(target=nodes.Name(name=item), body=[nodes.If() as only], else_=[], test=None):
            pass
        case _:
            return None
    match only:
        case nodes.If(test=nodes.Not(node=flag), elif_=[], else_=[]) | nodes.If(test=flag, body=[]):
            match flag:
                case nodes.Getattr(node=nodes.Name(name=owner)) if owner not in (item, "loop"):
                    return flag
    return None
