"""From text to tree-sitter's tree."""

import functools
import re
from collections.abc import Iterable, Iterator

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

# Text whose brackets pair up, to a depth of 8.
BALANCED = functools.reduce(lambda inner, _: rf"""(?:[^()"';\n]|\({inner}\))*+""", range(8), "")
# The grammar misreads some valid text, such as `$A/x-$B.$C`. It gets letters in place of what words.py reads.
MASKED = re.compile(
    rf"(?<=\(\(){BALANCED}(?=\)\))"  # arithmetic
    r"|\\[\\ ()]"  # escapes
    r"""|\$\{[^{}"'`\n]*+\}|\$[\w@*#?$!]"""  # variables
    r"|`#[^`\n]*+`"  # a comment among a command's lines
    r"|[^\0-~]"  # what takes several bytes
    r"|(?<![^\s;&|(])\[(?=\s)|(?<=\s)\](?![^\s;&|)])"  # [ and ], which become an ordinary command
)
READ_AS_TEXT = ("expansion", "arithmetic_expansion", "command_substitution", "heredoc_body")


@functools.lru_cache(256)
def parse(text: str) -> Node:
    """Its offsets count characters."""
    masked = MASKED.sub(lambda match: "_" * len(match[0]), text)
    return Parser(Language(tree_sitter_bash.language())).parse(f"{masked}\n\n".encode()).root_node


def first_error(node: Node) -> Node | None:
    """In a stretch that the grammar gave up on, it is the first token that belongs to no statement."""
    for child in node.children:
        if child.has_error and child.type not in READ_AS_TEXT and (error := first_error(child)):
            return error
        if node.is_error and not child.is_named and child.type not in (";", "&"):
            return child
    if node.is_missing:
        return node.parent
    return node if node.is_error else None


def operands(node: Node) -> Iterator[Node]:
    """Of a test, in order. The grammar's precedence is not bash's."""
    for child in node.children:
        yield from operands(child) if child.type.endswith("_expression") else [child]


def spans(source: str, nodes: Iterable[Node]) -> list[tuple[str, int]]:
    """The words, each with its row. Nodes that touch are one word."""
    found = list[tuple[str, int]]()
    end = 0
    for node in (node for node in nodes if node.type != "comment"):
        text = source[node.start_byte : node.end_byte]
        touches = found and source[end : node.start_byte] in ("", "\\\n")
        if touches and not {text, found[-1][0]} & {"(", ")", "&&", "||"}:
            start, row = found.pop()
            found.append((start + text, row))
        else:
            found.append((text, node.start_point.row))
        end = node.end_byte
    return found
