"""Adds a `break` to template loops that use a flag in place of one. `Template` applies this at load.

Gemma 4's template finds each message's neighbour by scanning all the other messages, and sets a flag to skip
the rest once it has found it. That is quadratic, and takes seconds for a thousand messages.
"""

from jinja2 import nodes


def break_idle_loops(tree: nodes.Template) -> None:
    for loop in tree.find_all(nodes.For):
        flag = _done_flag(loop)
        if flag is not None:
            break_if_done = nodes.If(flag, [nodes.Break()], [], [])
            loop.body.insert(0, break_if_done)


def _done_flag(loop: nodes.For) -> nodes.Expr | None:
    """A flag such as `ns.found` that makes the whole body do nothing, and which therefore stays set."""
    match loop:
        case nodes.For(target=nodes.Name(name=loop_variable), body=[nodes.If() as body], else_=[], test=None):
            flag = _skip_condition(body)
        case _:
            return None
    match flag:
        # An attribute of the item or of `loop` changes with each iteration.
        case nodes.Getattr(node=nodes.Name(name=owner)) if owner not in (loop_variable, "loop"):
            return flag
    return None


def _skip_condition(statement: nodes.If) -> nodes.Expr | None:
    """An expression under which the statement does nothing."""
    match statement:
        case nodes.If(test=nodes.Not(node=condition), elif_=[], else_=[]):  # if not X: …
            return condition
        case nodes.If(test=nodes.Expr() as condition, body=[]):  # if X: (nothing) else: …
            return condition
    return None
