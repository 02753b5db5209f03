"""The limits on llguidance's work for one grammar. They are the same wherever it is checked or followed."""

from llguidance import LLParserLimits


def parser_limits(grammar: str) -> LLParserLimits:
    """llguidance's defaults, raised in proportion to the grammar's length.

    The defaults end a reply at some hundreds of optional properties or tools. Each of those takes at least
    ten characters, and was measured to need up to 8 items in a row and 100 in a step. The lexer gets more
    in any case, for patterns and `multipleOf`. Its fuel bounds one mask to some tenths of a second.
    """
    size = len(grammar)
    default = LLParserLimits()
    return LLParserLimits(
        max_items_in_row=default.max_items_in_row + 2 * size,
        step_max_items=default.step_max_items + 30 * size,
        initial_lexer_fuel=10 * default.initial_lexer_fuel + 100 * size,
        step_lexer_fuel=10 * default.step_lexer_fuel + 30 * size,
        max_grammar_size=default.max_grammar_size + size,
        verbose_errors=False,
    )
