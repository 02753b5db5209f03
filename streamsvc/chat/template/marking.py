"""Rewrites a template's syntax tree, so that the control tokens it writes become stand-ins.

Most are whole inside a constant. Some templates build them from pieces: constants that are joined or
formatted, or a role between two constants. Roles are a closed set, so those are the template's too.
"""

from collections import Counter
from contextlib import suppress
from functools import reduce

from jinja2 import nodes
from jinja2.sandbox import SandboxedFormatter
from jinja2.visitor import NodeTransformer

from streamsvc.chat.template.stand_ins import StandIns

_ROLES = [
    spelling
    for role in ("system", "developer", "user", "assistant", "model", "tool")
    for spelling in (role, role.title(), role.upper())
]


def mark_template(tree: nodes.Template, stand_ins: StandIns) -> nodes.Template:
    _JoinPieces(tree, stand_ins).visit(tree)
    for constant in tree.find_all(nodes.Const):
        if isinstance(constant.value, str):
            constant.value = stand_ins.mark(constant.value)
    for data in tree.find_all(nodes.TemplateData):
        data.data = stand_ins.mark(data.data)
    tree.set_lineno(1)  # only the new nodes lack one
    return tree


class _JoinPieces(NodeTransformer):
    """Makes every control token whole inside one constant."""

    def __init__(self, tree: nodes.Template, stand_ins: StandIns) -> None:
        self._tokens = [token for token in stand_ins.of if any(role in token for role in _ROLES)]
        self._formatter = SandboxedFormatter(tree.environment)  # type: ignore[arg-type]
        self._constants: dict[str, str] = {}
        stores = Counter(name.name for name in tree.find_all(nodes.Name) if name.ctx != "load")
        for statement in tree.body:
            match statement:
                case nodes.Assign(target=nodes.Name(name=name), node=value) if stores[name] == 1:
                    if (text := self._text(self.visit(value))) is not None:
                        self._constants[name] = text

    def visit_Add(self, node: nodes.Add) -> nodes.Expr:
        operands: list[nodes.Expr] = []
        left: nodes.Expr = node
        while isinstance(left, nodes.Add):
            operands.insert(0, left.right)
            left = left.left
        return reduce(nodes.Add, self._join([left, *operands]))

    def visit_Concat(self, node: nodes.Concat) -> nodes.Concat:
        return nodes.Concat(self._join(node.nodes))

    def visit_Output(self, node: nodes.Output) -> nodes.Output:
        return nodes.Output(self._join(node.nodes), lineno=node.lineno)

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        self.generic_visit(node)
        match node:
            case nodes.Call(node=nodes.Getattr(node=owner, attr="format"), kwargs=[], dyn_args=None):
                pattern, *values = [self._text(part) for part in (owner, *node.args)]
                if pattern is not None and None not in values:
                    with suppress(LookupError, ValueError):  # then it fails when rendered, as it should
                        return nodes.Const(self._formatter.format(pattern, *values))
        return node

    def _text(self, node: nodes.Node) -> str | None:
        match node:
            case nodes.Const(value=str(text)) | nodes.TemplateData(data=text):
                return text
            case nodes.Name(name=name):
                return self._constants.get(name)
        return None

    def _join(self, operands: list[nodes.Expr]) -> list[nodes.Expr]:
        """Operands that are written one after the other, with constant neighbours merged."""
        parts: list[str | nodes.Expr] = []
        for operand in map(self.visit, operands):
            if (text := self._text(operand)) is None:
                parts.append(operand)
            elif parts and isinstance(parts[-1], str):
                parts[-1] += text
            else:
                parts.append(text)
        for at in range(len(parts) - 2):
            match parts[at : at + 3]:
                case [str(before), nodes.Expr() as role, str(after)] if _is_role(role):
                    parts[at : at + 3] = self._around_role(before, role, after)
        return [nodes.Const(part) if isinstance(part, str) else part for part in parts]

    def _around_role(self, before: str, role: nodes.Expr, after: str) -> list[str | nodes.Expr]:
        """`'<|' + role + '|>'` becomes `'<|user|>' if role == 'user' else … else '<|' ~ role ~ '|>'`."""
        splits = [token.partition(name) for token in self._tokens for name in _ROLES if name in token]
        fitting = [
            (head, name, tail)
            for head, name, tail in splits
            if before.endswith(head) and after.startswith(tail)
        ]
        if not fitting:
            return [before, role, after]
        head, _, tail = max(fitting, key=lambda split: len(split[0] + split[2]))
        choice: nodes.Expr = nodes.Concat([nodes.Const(head), role, nodes.Const(tail)])
        for _, name, _ in fitting:
            test = nodes.Compare(role, [nodes.Operand("eq", nodes.Const(name))])
            choice = nodes.CondExpr(test, nodes.Const(head + name + tail), choice)
        return [before.removesuffix(head), choice, after.removeprefix(tail)]


def _is_role(node: nodes.Node | None) -> bool:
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
