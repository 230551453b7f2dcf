"""Formats Markdown tables and inserts them into the docs."""

import re
from collections.abc import Iterable, Sequence

_TABLE_PATTERN = re.compile(r"(<!-- results: (?P<name>[\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)

Tables = dict[str, str]
"""Markdown text, keyed by the name in its `<!-- results: name -->` marker."""


def format_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """Format `header` and `rows` as a Markdown table."""
    first, *others = (f"| {' | '.join(map(str, line))} |\n" for line in (header, *rows))
    return "".join([first, "|---" * len(header), "|\n", *others])


def insert_tables(page: str, tables: Tables) -> str:
    """Replace the text between each `<!-- results: name -->` and `<!-- end -->` with its table."""
    return _TABLE_PATTERN.sub(lambda match: match[1] + tables[match["name"]] + match[3], page)
