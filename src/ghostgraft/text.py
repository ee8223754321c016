"""Escaping of untrusted text, such as file and class names, before it is written to a terminal or a file."""


def escape_unprintable(text: str) -> str:
    """Replace control characters, which a terminal would interpret, and undecodable bytes with backslash escapes."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def escape_unprintable_lines(text: str) -> str:
    """Like `escape_unprintable`, but keep newlines and expand tabs."""
    return "\n".join(map(escape_unprintable, text.expandtabs().split("\n")))


def replace_surrogates(text: str) -> str:
    """Replace each undecodable byte of a file name with `?`. JSON and Parquet cannot store lone surrogates."""
    return text.encode(errors="replace").decode()
