"""Asking which of a list of choices follows a prompt: by the logprob of each, or by a greedy walk of their trie."""

import time
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from pipeline.core.step import SamplingMetadata, TokenOutput
from pipeline.engine.request import NOT_FINITE, Prompt, Request

Choices = tuple[tuple[int, ...], ...]


@dataclass(eq=False, slots=True)
class _Node:
    index: int
    children: dict[int, "_Node"] = field(default_factory=dict)
    choice: int | None = None  # the first that ends here


class _Limb(NamedTuple):
    """A path from the root, and the nodes at its end that no earlier limb has."""

    tokens: tuple[int, ...]
    nodes: list[_Node]


class Trie:
    def __init__(self, choices: Choices) -> None:
        if not choices or not all(choices):
            raise ValueError("there must be a choice, and each needs at least one token")
        self.root = _Node(0)
        self.size = 1
        self.limbs: list[_Limb] = []  # depth first, so each finds its start in the one before
        self.paths: list[list[int]] = [[] for _ in choices]  # the indexes of each choice's nodes
        for index in sorted(range(len(choices)), key=choices.__getitem__):
            self._add(index, choices[index])

    def _add(self, index: int, tokens: tuple[int, ...]) -> None:
        node, fresh = self.root, []
        for token in tokens:
            if not node.children:
                fresh.append(node)
            if token not in node.children:
                node.children[token] = _Node(self.size)
                self.size += 1
            node = node.children[token]
            self.paths[index].append(node.index)
        if node.choice is None:
            node.choice = index
        if fresh:
            self.limbs.append(_Limb(tokens[:-1], fresh))


def trie_tokens(choices: Choices) -> int:
    """The choice tokens that one row computes. A last token is only read from the logits before it."""
    return sum(len(limb.nodes) for limb in Trie(choices).limbs) - 1


class Choosing(Request):
    """A row as a whole. It is never scheduled itself: its branches are, and each makes the next."""

    def __init__(self, prompt: Prompt, trie: Trie) -> None:
        super().__init__(prompt)
        self.trie = trie
        self.logprobs: dict[int, float] = {}  # by node
        self.open_branches = 0


class Branch(Request):
    """The prompt and one limb. It finds all but the limb's own nodes in the cache, and reads their children."""

    generates = False

    def __init__(self, row: Choosing, index: int = 0) -> None:
        tokens, self._nodes = row.trie.limbs[index]
        super().__init__(
            Prompt(row.prompt.tokens + array("i", tokens), row.prompt.media, row.prompt.adapter), axes=row.axes
        )
        self.admitted_at = row.admitted_at
        self._row, self._index, self._heard, self._sound = row, index, 0, True
        self.wanted = self.prompt_length - len(self._nodes)
        self.lasting = 0 if index else row.prompt_length
        row.open_branches += 1

    def draw(self, position: int) -> SamplingMetadata:
        return SamplingMetadata.for_logprobs([*self._nodes[position - self.prompt_length].children])

    def scheduled(self) -> Request | None:
        row, following = self._row, self._index + 1
        if not self._index:
            row.cached_tokens, row.admitted_at = self.cached_tokens, self.admitted_at
        return Branch(row, following) if following < len(row.trie.limbs) and not row.error else None

    def accept(self, choice: TokenOutput) -> None:
        if choice.token < 0:
            self._sound = False
        else:
            for child, logprob in zip(self._nodes[self._heard].children.values(), choice.values, strict=True):
                self._row.logprobs[child.index] = logprob
        self._heard += 1
        if self._heard == len(self._nodes):
            self._finish("stop", None if self._sound else NOT_FINITE)

    def conclude(self) -> Request | None:
        row = self._row
        row.error = row.error or self.error
        row.open_branches -= 1
        if row.open_branches:
            return None
        row.finish_reason, row.finished_at = "error" if row.error else "stop", self.finished_at
        if not row.error:
            row.values = [sum(map(row.logprobs.__getitem__, path)) for path in row.trie.paths]
        return row


class Walk(Request):
    """Reads the logprobs of the rivals at each fork, which for long lists takes far less memory than masks."""

    looks_back = True

    def __init__(self, prompt: Prompt, trie: Trie) -> None:
        super().__init__(prompt)
        self._descend(trie.root, [])

    def draw(self, position: int) -> SamplingMetadata:
        return SamplingMetadata.for_logprobs([*self._fork.children])

    def accept(self, choice: TokenOutput) -> None:
        del self.awaited[0]
        self.first_token_at = self.first_token_at or time.perf_counter()
        if choice.token < 0:
            self.fail(NOT_FINITE)
        else:
            token = [*self._fork.children][choice.values.index(max(choice.values))]
            self._descend(self._fork.children[token], [token])

    def _descend(self, node: _Node, tokens: list[int]) -> None:
        while len(node.children) == 1:
            ((token, node),) = node.children.items()
            tokens.append(token)
        for token in tokens:
            self._extend(token)
        self._fork, self.wanted = node, len(self.tokens) - 1
        if not node.children:
            self.picked = node.choice
            self._finish("stop")
