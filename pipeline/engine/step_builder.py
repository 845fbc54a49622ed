"""Lays the tokens that the scheduler has chosen into one step."""

from collections.abc import Iterator
from itertools import chain

from pipeline.core.step import InputEmbeddings, Step
from pipeline.engine.request import Request


class StepBuilder:
    def __init__(self, page_size: int) -> None:
        self.step = Step(page_size)
        self._for_outputs: list[Request] = []
        self._for_states: list[Request] = []

    def askers(self) -> Iterator[Request]:
        """The request behind each of the step's results."""
        return chain(self._for_outputs, self._for_states)

    def add_embeddings(self, request: Request, end: int, bidirectional: bool) -> int:
        """Before the tokens that they replace. Returns `end`, or a later one that splits no span of two-way attention.

        A match may end inside such a span: the cached part was computed with all of it in sight.
        """
        step, start = self.step, request.computed
        for item, runs in request.prompt.media:
            row = 0
            for first, length in runs:
                if bidirectional and first < end < first + length:
                    end = min(first + length, request.length)
                low, high = max(first, start), min(first + length, end)
                if low < high:
                    at, rows = len(step.tokens) + low - start, request.embeddings[item.key]
                    step.embeddings.append(InputEmbeddings(at, rows, row + low - first, row + high - first))
                    step.bidirectional += [(at, high - low)] if bidirectional else []
                row += length
        return end

    def add_tokens(self, request: Request, end: int) -> None:
        """From the first that is not computed."""
        step, start, size, pages = self.step, request.computed, self.step.page_size, request.pages
        self._begin(request, end)
        if end - start == 1:  # decoding, which most calls are
            step.tokens.append(request.awaited[0] if request.awaited else request.tokens[start])
            step.positions.append(start)
            step.slots.append(pages[start // size] * size + start % size)
            step.table_starts.append(len(step.pages))
        else:
            step.tokens.extend(request.tokens[start:end])
            step.positions.extend(range(start, end))
            step.slots.extend([pages[at // size] * size + at % size for at in range(start, end)])
            step.table_starts.extend([len(step.pages)] * (end - start))
        step.pages += pages
        for position in range(request.wanted, end):
            at = len(step.tokens) - end + position
            self._ask(request, position, at)
            for fork in request.forks:
                self._ask(fork, position, at)

    def add_guesses(self, request: Request, guesses: list[int]) -> None:
        """Right after its last known token. It may have been given more pages since."""
        step, start, size, pages = self.step, request.computed, self.step.page_size, request.pages
        self._begin(request, start + len(guesses))
        table = step.table_starts[-1]
        step.pages += pages[len(step.pages) - table :]
        for position, token in enumerate(guesses, start):
            request.awaited[-1] = token
            step.tokens.append(token)
            step.positions.append(position)
            step.slots.append(pages[position // size] * size + position % size)
            step.table_starts.append(table)
            self._ask(request, position, len(step.tokens) - 1)

    def _begin(self, request: Request, end: int) -> None:
        step, start, at = self.step, request.computed, len(self.step.tokens)
        if request.axes:
            step.mrope_positions.append((at, request.mrope_positions_of(start, end)))
        if request.prompt.adapter:
            step.adapters.setdefault(request.prompt.adapter, []).extend(range(at, at + end - start))
        request.computed = end

    def _ask(self, request: Request, position: int, at: int) -> None:
        """For the result at a position, which is token `at` of the step."""
        step, request.wanted = self.step, position + 1
        if request.wants_states:
            self._for_states.append(request)
            step.state_indexes.append(at)
            return
        self._for_outputs.append(request)
        step.sampling.append(request.draw(position))
        if request.generates and position + 1 >= len(request.tokens):
            request.awaited.append(~len(step.logits_indexes))
        step.logits_indexes.append(at)
        if request.sampling.logprobs is not None:
            step.top_logprobs = max(step.top_logprobs or 0, request.sampling.logprobs)
