"""Which of a list of choices follows a prompt: by the logprob of every choice, or by a greedy walk of their trie."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from pipeline.core.step import SamplingMetadata, TokenOutput
from pipeline.engine.params import Choices, Prompt
from pipeline.engine.request import NOT_FINITE, Request
from pipeline.engine.request_group import RequestGroup, RequestOutput


@dataclass(eq=False, slots=True)
class _Node:
    index: int
    children: dict[int, "_Node"] = field(default_factory=dict)
    choice: int | None = None  # the first that ends here


class _Branch(NamedTuple):
    """A path from the root of the trie, and the nodes at its end that no earlier branch has."""

    tokens: tuple[int, ...]
    new_nodes: list[_Node]


class Trie:
    """The choices' tokens as a tree, cut into branches that together compute each inner node once."""

    def __init__(self, choices: Choices) -> None:
        if not choices or not all(choices):
            raise ValueError("there must be a choice, and each needs at least one token")
        self.root, self.size = _Node(0), 1
        self.branches: list[_Branch] = []  # depth first, so each finds its prefix cached by the one before
        self.paths: list[list[int]] = [[] for _ in choices]  # the indexes of each choice's nodes
        for index in sorted(range(len(choices)), key=choices.__getitem__):
            self._add(index, choices[index])

    def _add(self, index: int, tokens: tuple[int, ...]) -> None:
        node, new_nodes = self.root, []
        for token in tokens:
            if not node.children:
                new_nodes.append(node)
            if token not in node.children:
                node.children[token] = _Node(self.size)
                self.size += 1
            node = node.children[token]
            self.paths[index].append(node.index)
        if node.choice is None:
            node.choice = index
        if new_nodes:
            self.branches.append(_Branch(tokens[:-1], new_nodes))


def trie_tokens(choices: Choices) -> int:
    """How many choice tokens one row computes. A choice's last token is only read from the logits before it."""
    return sum(len(branch.new_nodes) for branch in Trie(choices).branches) - 1


class ChoiceGroup(RequestGroup):
    """Scores every choice, with a request for each branch. Scheduling one makes the next, so few exist at once."""

    def __init__(self, prompt: Prompt, trie: Trie) -> None:
        super().__init__(prompt, (ChoiceGroup, trie))
        self.trie = trie
        self.logprobs: dict[int, float] = {}  # by node
        self.error: str | None = None
        self._first: Request | None = None

    def next_members(self, limit: int) -> list[Request]:
        if self._first:
            return []
        self._first = BranchRequest(self, 0)
        return [self._first]

    def result(self) -> RequestOutput:
        assert self._first
        row = Request(self.prompt, queued_at=self._first.queued_at, finished_at=time.perf_counter())
        row.cached_tokens, row.admitted_at = self._first.cached_tokens, self._first.admitted_at
        row.error, row.finish_reason = self.error, "error" if self.error else "stop"
        values = None if self.error else [sum(map(self.logprobs.__getitem__, path)) for path in self.trie.paths]
        return RequestOutput(self.request_id, [row], values=values)


class BranchRequest(Request):
    """The prompt and one branch. At each of the branch's new nodes it reads the logprobs of that node's children."""

    generates = False
    group: ChoiceGroup

    def __init__(self, group: ChoiceGroup, index: int) -> None:
        tokens, self._nodes = group.trie.branches[index]
        prompt = Prompt(group.prompt.tokens, group.prompt.media, group.prompt.adapter)
        prompt.tokens.extend(tokens)
        super().__init__(prompt)
        self._index, self._num_outputs, self._is_finite = index, 0, True
        self.next_output = self.prompt_length - len(self._nodes)
        self.num_unchecked = 0 if index else len(group.prompt.tokens)

    def sampling_metadata(self, position: int) -> SamplingMetadata:
        return SamplingMetadata.for_logprobs([*self._nodes[position - self.prompt_length].children])

    def on_scheduled(self) -> Request | None:
        if self._index + 1 == len(self.group.trie.branches) or self.group.error:
            return None
        following = BranchRequest(self.group, self._index + 1)
        following.cached_tokens, following.admitted_at = self.cached_tokens, self.admitted_at  # the row has started
        following.mrope_positions = self.mrope_positions
        self.group.adopt(following)
        return following

    def add_output(self, output: TokenOutput) -> None:
        if output.token < 0:
            self._is_finite = False
        else:
            for child, logprob in zip(self._nodes[self._num_outputs].children.values(), output.values, strict=True):
                self.group.logprobs[child.index] = logprob
        self._num_outputs += 1
        if self._num_outputs == len(self._nodes):
            self._finish("stop", None if self._is_finite else NOT_FINITE)

    def _finish(self, reason: str, error: str | None = None) -> None:
        super()._finish(reason, error)
        self.group.error = self.group.error or self.error


class WalkRequest(Request):
    """Takes the likeliest child wherever the trie forks. For long lists, logprobs take far less memory than masks."""

    can_overlap = False

    def __init__(self, prompt: Prompt, trie: Trie) -> None:
        super().__init__(prompt)
        self._descend(trie.root, [])

    def sampling_metadata(self, position: int) -> SamplingMetadata:
        return SamplingMetadata.for_logprobs([*self._fork.children])

    def _append(self, output: TokenOutput) -> None:
        token = [*self._fork.children][output.values.index(max(output.values))]
        self._descend(self._fork.children[token], [token])

    def _descend(self, node: _Node, tokens: list[int]) -> None:
        """Append `tokens`, and all that follow from `node` up to the next fork or the end of a choice."""
        while len(node.children) == 1:
            ((token, node),) = node.children.items()
            tokens.append(token)
        for token in tokens:
            self._append_token(token)
        self._fork, self.next_output = node, len(self.tokens) - 1
        if not node.children:
            self.picked = node.choice
            self._finish("stop")
