"""Which of a list of choices follows a prompt: by the logprob of every choice, or by a greedy walk of their trie."""

import time
from dataclasses import dataclass, field

from pipeline.core.step import SamplingMetadata, TokenOutput
from pipeline.engine.params import Choices, Prompt
from pipeline.engine.request import NOT_FINITE, Request
from pipeline.engine.request_group import RequestOutput, Rounds


@dataclass(eq=False, slots=True)
class _Node:
    children: dict[int, "_Node"] = field(default_factory=dict)
    choice: int | None = None  # the first that ends here
    branch: int = 0  # the one that computes it, if it has children


class Trie:
    """The choices' tokens as a tree, cut into branches that together compute each inner node once."""

    def __init__(self, choices: Choices) -> None:
        if not choices or not all(choices):
            raise ValueError("there must be a choice, and each needs at least one token")
        self.root = _Node()
        # A branch is the tokens of a path from the root, and the nodes at its end that no earlier branch has.
        # They are in depth-first order, so each finds its prefix cached by the one before.
        self.branches: list[tuple[tuple[int, ...], list[_Node]]] = []
        self.fork_depths: list[set[int]] = []  # for each branch, the depths at which later ones leave its own nodes
        self.paths: list[list[_Node]] = [[] for _ in choices]  # each choice's nodes
        for index in sorted(range(len(choices)), key=choices.__getitem__):
            self._add(index, choices[index])

    def _add(self, index: int, tokens: tuple[int, ...]) -> None:
        node, new_nodes = self.root, []
        for token in tokens:
            if not node.children:
                new_nodes.append(node)
                node.branch = len(self.branches)
            node = node.children.setdefault(token, _Node())
            self.paths[index].append(node)
        if node.choice is None:
            node.choice = index
        if new_nodes:
            if (depth := len(tokens) - len(new_nodes) - 1) >= 0:  # of the last node that an earlier branch computes
                self.fork_depths[[self.root, *self.paths[index]][depth].branch].add(depth)
            self.branches.append((tokens[:-1], new_nodes))
            self.fork_depths.append(set())


def trie_tokens(choices: Choices) -> int:
    """How many choice tokens one row computes. A choice's last token is only read from the logits before it."""
    return sum(len(new_nodes) for _, new_nodes in Trie(choices).branches) - 1


def score_choices(prompt: Prompt, trie: Trie) -> Rounds:
    """Score every choice, with a request for each branch. Scheduling one makes the next, so few exist at once."""
    row, logprobs = Request(prompt), dict[_Node, float]()  # the row stands for its branches, and is never scheduled
    first = BranchRequest(row, trie, logprobs, 0)
    yield [first]
    row.cached_tokens, row.admitted_at = first.cached_tokens, first.admitted_at
    row.finish_reason, row.finished_at = "error" if row.error else "stop", time.perf_counter()
    values = None if row.error else [sum(map(logprobs.__getitem__, path)) for path in trie.paths]
    return RequestOutput([row], values=values)


class BranchRequest(Request):
    """The prompt and one branch. At each of the branch's new nodes it reads the logprobs of that node's children."""

    generates = False

    def __init__(self, row: Request, trie: Trie, logprobs: dict[_Node, float], index: int) -> None:
        super().__init__(row.prompt)
        self._row, self._trie, self._logprobs, self._index = row, trie, logprobs, index
        self._num_outputs, self._is_finite = 0, True
        tokens, self._nodes = trie.branches[index]
        for token in tokens:
            self._append_token(token)
        self.prompt_length = len(self.tokens)
        self.next_output = self.prompt_length - len(self._nodes)
        self.num_unchecked = 0 if index else row.prompt_length

    def sampling_metadata(self, position: int) -> SamplingMetadata:
        return SamplingMetadata.for_logprobs([*self._nodes[position - self.prompt_length].children])

    def fork_points(self) -> list[int]:
        return [self._row.prompt_length + depth for depth in self._trie.fork_depths[self._index]]

    def on_scheduled(self) -> Request | None:
        if self._index + 1 == len(self._trie.branches) or self._row.error:
            return None
        following = BranchRequest(self._row, self._trie, self._logprobs, self._index + 1)
        following.cached_tokens, following.admitted_at = self.cached_tokens, self.admitted_at  # the row has started
        following.mrope_positions = self.mrope_positions
        self.group.adopt(following)
        return following

    def add_output(self, output: TokenOutput) -> None:
        if output.token < 0:
            self._is_finite = False
        else:
            self._logprobs.update(zip(self._nodes[self._num_outputs].children.values(), output.values, strict=True))
        self._num_outputs += 1
        if self._num_outputs == len(self._nodes):
            self._finish("stop", None if self._is_finite else NOT_FINITE)

    def _finish(self, reason: str, error: str | None = None) -> None:
        super()._finish(reason, error)
        self._row.error = self._row.error or self.error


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
