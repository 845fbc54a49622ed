"""The trie of a list of choices."""

Choices = tuple[tuple[int, ...], ...]


def trie_tokens(choices: Choices) -> int:
    """The choice tokens that one row computes. A last token is only read from the logits before it."""
    return len({choice[:end] for choice in choices for end in range(1, len(choice))})
