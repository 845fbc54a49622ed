"""Counts as a message spells them."""


def counted(number: int, noun: str = "row") -> str:
    """For example `1 row` or `1,200 rows`."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
