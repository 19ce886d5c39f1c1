"""Make the user's text safe to put into markup."""

import html


def as_markup(text: str) -> str:
    """For HTML and XML. Characters that neither may hold are spelt as Python spells them."""
    return html.escape("".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text))
