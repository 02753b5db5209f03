"""Rewrites a template's syntax tree index load, so that the control tokens it writes become stand-ins.

Most control tokens are whole inside one string constant. Some templates build them from pieces: constants
that are joined or formatted, or a role between two constants. Those pieces are joined first. A request can
only choose a role from a fixed set, so a token that is built from one still counts as the template's own.
"""

from collections import Counter
from contextlib import suppress
from functools import reduce
from typing import NamedTuple

from jinja2 import nodes
from jinja2.sandbox import SandboxedFormatter
from jinja2.visitor import NodeTransformer

from streamsvc.chat.template.stand_ins import StandIns

_ROLES = [
    spelling
    for role in ("system", "developer", "user", "assistant", "model", "tool")
    for spelling in (role, role.title(), role.upper())
]


class _RoleToken(NamedTuple):
    """A control token that has a role in it, such as `<|user|>`, split around the role."""

    prefix: str
    role: str
    suffix: str


def mark_template(tree: nodes.Template, stand_ins: StandIns) -> nodes.Template:
    _TokenJoiner(tree, stand_ins).visit(tree)
    for constant in tree.find_all(nodes.Const):
        if isinstance(constant.value, str):
            constant.value = stand_ins.mark(constant.value)
    for data in tree.find_all(nodes.TemplateData):
        data.data = stand_ins.mark(data.data)
    tree.set_lineno(1)  # affects only the new nodes, which have no line number
    return tree


class _TokenJoiner(NodeTransformer):
    """Makes every control token whole inside one constant."""

    def __init__(self, tree: nodes.Template, stand_ins: StandIns) -> None:
        self._role_tokens = [
            _RoleToken(*token.partition(role))
            for token in stand_ins.by_token
            for role in _ROLES
            if role in token
        ]
        self._formatter = SandboxedFormatter(tree.environment)  # type: ignore[arg-type]
        self._constants: dict[str, str] = {}
        self._collect_constants(tree)

    def _collect_constants(self, tree: nodes.Template) -> None:
        """Find the variables that are set to a string at the top level, and never set again."""
        assignment_counts = Counter(name.name for name in tree.find_all(nodes.Name) if name.ctx != "load")
        for statement in tree.body:
            match statement:
                case nodes.Assign(target=nodes.Name(name=name), node=value) if assignment_counts[name] == 1:
                    text = self._constant_text(self.visit(value))
                    if text is not None:
                        self._constants[name] = text

    def visit_Add(self, node: nodes.Add) -> nodes.Expr:
        # `a + b + c` is parsed as `(a + b) + c`. Flatten that, to see which operands are neighbours.
        operands: list[nodes.Expr] = []
        left: nodes.Expr = node
        while isinstance(left, nodes.Add):
            operands.insert(0, left.right)
            left = left.left
        return reduce(nodes.Add, self._join_operands([left, *operands]))

    def visit_Concat(self, node: nodes.Concat) -> nodes.Concat:
        return nodes.Concat(self._join_operands(node.nodes))

    def visit_Output(self, node: nodes.Output) -> nodes.Output:
        return nodes.Output(self._join_operands(node.nodes), lineno=node.lineno)

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        """Evaluate `str.format` where the pattern and its arguments are all constant."""
        self.generic_visit(node)
        match node:
            case nodes.Call(node=nodes.Getattr(node=owner, attr="format"), kwargs=[], dyn_args=None):
                pattern = self._constant_text(owner)
                values = [self._constant_text(argument) for argument in node.args]
                if pattern is not None and None not in values:
                    with suppress(LookupError, ValueError):  # then it fails when rendered, as it should
                        return nodes.Const(self._formatter.format(pattern, *values))
        return node

    def _constant_text(self, node: nodes.Node) -> str | None:
        match node:
            case nodes.Const(value=str(text)) | nodes.TemplateData(data=text):
                return text
            case nodes.Name(name=name):
                return self._constants.get(name)
        return None

    def _join_operands(self, operands: list[nodes.Expr]) -> list[nodes.Expr]:
        """Takes operands whose texts are concatenated, and merges the neighbours that are constant."""
        parts: list[str | nodes.Expr] = []
        for operand in map(self.visit, operands):
            text = self._constant_text(operand)
            if text is None:
                parts.append(operand)
            elif parts and isinstance(parts[-1], str):
                parts[-1] += text
            else:
                parts.append(text)
        for index in range(len(parts) - 2):
            match parts[index : index + 3]:
                case [str(before), nodes.Expr() as role, str(after)] if _is_role(role):
                    parts[index : index + 3] = self._expand_role(before, role, after)
        return [nodes.Const(part) if isinstance(part, str) else part for part in parts]

    def _expand_role(self, before: str, role: nodes.Expr, after: str) -> list[str | nodes.Expr]:
        """`'<|' + role + '|>'` becomes `'<|user|>' if role == 'user' else … else '<|' ~ role ~ '|>'`."""
        possible_tokens = [
            token
            for token in self._role_tokens
            if before.endswith(token.prefix) and after.startswith(token.suffix)
        ]
        if not possible_tokens:
            return [before, role, after]
        widest = max(possible_tokens, key=lambda token: len(token.prefix) + len(token.suffix))
        choice: nodes.Expr = nodes.Concat([nodes.Const(widest.prefix), role, nodes.Const(widest.suffix)])
        for token in possible_tokens:
            has_this_role = nodes.Compare(role, [nodes.Operand("eq", nodes.Const(token.role))])
            whole_token = nodes.Const(widest.prefix + token.role + widest.suffix)
            choice = nodes.CondExpr(has_this_role, whole_token, choice)
        return [before.removesuffix(widest.prefix), choice, after.removeprefix(widest.suffix)]


def _is_role(node: nodes.Node | None) -> bool:
    """Whether this is `x.role`, `x['role']` or `role`, under any filters."""
    match node:
        case (
            nodes.Getattr(attr="role")
            | nodes.Getitem(arg=nodes.Const(value="role"))
            | nodes.Name(name="role")
        ):
            return True
        case nodes.Filter(node=inner):
            return _is_role(inner)
    return False
