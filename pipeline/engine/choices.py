"""Which choice follows a prompt: by every choice's logprob, by a best-first search, or by a greedy walk of the trie."""

import time
from heapq import heappop, heappush
from typing import NamedTuple

from pipeline.core.step import SamplingMetadata, TokenOutput
from pipeline.engine.choice_trie import Node, Trie
from pipeline.engine.params import Prompt
from pipeline.engine.request import NOT_FINITE, Request
from pipeline.engine.request_group import RequestOutput, Rounds


class _Row(Request):
    """Stands for the requests that score one row's choices, and gathers their logprobs. It is never scheduled."""

    def __init__(self, prompt: Prompt, trie: Trie) -> None:
        super().__init__(prompt)
        self.trie, self.logprobs = trie, dict[Node, float]()

    def logprob(self, path: list[Node]) -> float:
        return sum(map(self.logprobs.__getitem__, path))

    def finished(self) -> RequestOutput:
        self.finish_reason, self.finished_at = "error" if self.error else "stop", time.perf_counter()
        self.logprobs = {}
        return RequestOutput([self])


def score_choices(prompt: Prompt, trie: Trie) -> Rounds:
    """Score every choice, with a request for each branch. Scheduling one makes the next, so few exist at once."""
    row = _Row(prompt, trie)
    first = BranchRequest(row, 0)
    yield [first]
    _take_over(row, first)
    values = None if row.error else list(map(row.logprob, trie.paths))
    return row.finished()._replace(values=values, choice_tokens=trie.num_tokens)


class _Candidate(NamedTuple):
    """A choice that is scored, or all those past a node that is not yet computed. The most promising sorts first."""

    cost: float  # the score negated, or the least that it could be
    choice: int  # the first of them, which would win a tie
    depth: int = 0
    node: Node | None = None  # None for a choice that is scored


def search_choices(prompt: Prompt, trie: Trie) -> Rounds:
    """Find the first of the choices with the highest score, by a best-first search.

    No logprob is positive, so a path's logprob over the greatest length beneath it bounds the scores there.
    """
    row, frontier, num_nodes = _Row(prompt, trie), [_Candidate(0.0, 0, 0, trie.root)], 0
    while (best := heappop(frontier)).node:
        path, nodes = trie.paths[best.choice], [best.node]
        for following in path[best.depth :]:  # as far as the next fork, or the end of a choice
            if len(nodes[-1].children) > 1 or following.endings:
                break
            nodes.append(following)
        depth, num_nodes = best.depth + len(nodes) - 1, num_nodes + len(nodes)
        request = SearchRequest(row, trie.choices[best.choice][:depth], nodes)
        yield [request]
        _take_over(row, request)
        if row.error:
            return row.finished()
        for child in nodes[-1].children.values():
            logprob = row.logprob([*path[:depth], child])
            for choice in child.endings:
                heappush(frontier, _Candidate(-logprob / trie.lengths[choice], choice))
            if child.children:
                heappush(frontier, _Candidate(-logprob / child.max_length, child.first_choice, depth + 1, child))
    return row.finished()._replace(picked=best.choice, choice_tokens=num_nodes - 1)


def _take_over(later: Request, earlier: Request) -> None:
    """Copy what was decided when the row's first request was admitted."""
    later.cached_tokens, later.admitted_at = earlier.cached_tokens, earlier.admitted_at
    later.mrope_positions = earlier.mrope_positions


class PathRequest(Request):
    """The prompt and a path of the trie. At each of `nodes`, which end the path, it reads their children's logprobs."""

    generates = False
    can_be_steady = False

    def __init__(self, row: _Row, tokens: tuple[int, ...], nodes: list[Node]) -> None:
        super().__init__(row.prompt)
        self._row, self._nodes, self._num_outputs, self._is_finite = row, nodes, 0, True
        for token in tokens:
            self._append_token(token)
        self.prompt_length = len(self.tokens)
        self.next_output = self.prompt_length - len(nodes)
        self.num_unchecked = row.prompt_length if nodes[0] is row.trie.root else 0

    def sampling_metadata(self, position: int) -> SamplingMetadata:
        return SamplingMetadata.for_logprobs([*self._nodes[position - self.prompt_length].children])

    def add_output(self, output: TokenOutput) -> None:
        if output.token < 0:
            self._is_finite = False
        else:
            children = self._nodes[self._num_outputs].children.values()
            self._row.logprobs.update(zip(children, output.values, strict=True))
        self._num_outputs += 1
        if self._num_outputs == len(self._nodes):
            self._finish("stop", None if self._is_finite else NOT_FINITE)

    def _finish(self, reason: str, error: str | None = None) -> None:
        super()._finish(reason, error)
        self._row.error = self._row.error or self.error


class BranchRequest(PathRequest):
    """One of the trie's branches."""

    def __init__(self, row: _Row, index: int) -> None:
        super().__init__(row, *row.trie.branches[index])
        self._index = index

    def fork_points(self) -> list[int]:
        return [self._row.prompt_length + depth for depth in self._row.trie.fork_depths[self._index]]

    def on_scheduled(self) -> Request | None:
        if self._index + 1 == len(self._row.trie.branches) or self._row.error:
            return None
        following = BranchRequest(self._row, self._index + 1)
        _take_over(following, self)
        self.group.adopt(following)
        return following


class SearchRequest(PathRequest):
    """One round of a search."""

    def __init__(self, row: _Row, tokens: tuple[int, ...], nodes: list[Node]) -> None:
        super().__init__(row, tokens, nodes)
        _take_over(self, row)
        self.continued_length = row.prompt_length  # a recurrent state there is held until the next round is queued

    @property
    def outgrew_rope(self) -> bool:
        """Decided by the length of the whole branch, so that the logprobs equal those of `score_choices`."""
        branch, _ = self._row.trie.branches[self._nodes[0].branch]
        return self._row.prompt_length + len(branch) > self.prompt.long_rope_after and not self.has_long_rope

    def fork_points(self) -> list[int]:
        return [self.prompt_length] if any(child.children for child in self._nodes[-1].children.values()) else []


class WalkRequest(Request):
    """Takes the likeliest child wherever the trie forks. For long lists, logprobs take far less memory than masks."""

    can_overlap = False
    can_be_steady = False

    def __init__(self, prompt: Prompt, trie: Trie) -> None:
        super().__init__(prompt)
        self._descend(trie.root, [])

    def sampling_metadata(self, position: int) -> SamplingMetadata:
        return SamplingMetadata.for_logprobs([*self._fork.children])

    def _append(self, output: TokenOutput) -> None:
        token = [*self._fork.children][output.values.index(max(output.values))]
        self._descend(self._fork.children[token], [token])

    def _descend(self, node: Node, tokens: list[int]) -> None:
        """Append `tokens`, and all that follow from `node` up to the next fork or the end of a choice."""
        while len(node.children) == 1 and not node.endings:
            ((token, node),) = node.children.items()
            tokens.append(token)
        for token in tokens:
            self._append_token(token)
        self._fork, self.next_output = node, len(self.tokens) - 1
        if node.endings:
            self.picked = node.endings[0]
            self._finish("stop")
