"""Small helpers for text. Each has a bug, which a task of the evaluation describes."""


def slug(title: str) -> str:
    """Return the title in lower case, with one hyphen between its words."""
    return title.lower().replace(" ", "-")


def clip(text: str, width: int) -> str:
    """Return at most width characters, the last a ~ if any were left out."""
    return text if len(text) <= width else text[:width] + "~"


def ordinal(n: int) -> str:
    """Return 1st, 2nd, 3rd, 4th and so on."""
    return str(n) + {1: "st", 2: "nd", 3: "rd"}.get(n % 10, "th")
