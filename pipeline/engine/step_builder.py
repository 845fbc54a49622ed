"""Packs the tokens that the scheduler picks into a `Step`, and records which request gets each of its outputs."""

from array import array
from itertools import accumulate

from pipeline.cache.pool import PagePool
from pipeline.core.step import InputEmbeddings, Step, consecutive, packed_integers
from pipeline.engine.noise import uniforms
from pipeline.engine.request import Request


class StepBuilder:
    def __init__(self, pool: PagePool) -> None:
        self.step, self._pool = Step(pool.page_size), pool
        self._for_logits: list[Request] = []
        self._for_states: list[Request] = []

    def output_requests(self) -> list[Request]:
        """The request behind each of the step's outputs."""
        return self._for_logits + self._for_states

    def add_tokens(self, request: Request, end: int) -> None:
        """Add its tokens from the first that is not computed up to `end`, or further to finish a bidirectional run."""
        step, start, size, pages = self.step, request.num_computed, self.step.page_size, request.pages
        if request.embeddings:
            end = self._add_embeddings(request, end)
        self._begin_span(request, end, len(step.tokens))
        if end - start == 1:
            step.tokens.append(request.output_placeholders[0] if request.output_placeholders else request.tokens[start])
            step.positions.append(start)
            step.slots.append(pages[start // size] * size + start % size)
            step.table_starts.append(len(step.pages))
        else:
            step.tokens += packed_integers(request.tokens[start:end])
            step.positions += consecutive(start, end)
            step.slots.extend(self._pool.slots(pages, start, end))
            step.table_starts += array("i", [len(step.pages)]) * (end - start)
        step.pages += pages
        if start < request.prompt_length:
            step.prompt_tokens += min(end, request.prompt_length) - start
        for position in range(request.next_output, end):
            at = len(step.tokens) - end + position
            self._add_output(request, position, at)
            for fork in request.forks:
                self._add_output(fork, position, at)

    def add_steady(self, requests: list[Request]) -> None:
        """The same as `add_tokens` for each of these, whose decoding is steady, in far fewer calls."""
        step, size, first = self.step, self.step.page_size, len(self.step.tokens)
        tokens: list[int] = []
        positions, slots, tables, seeds = [], [], [], []
        sampling, placeholder = step.sampling, ~len(step.logits_indexes)
        for request in requests:
            position, pages, placeholders = request.num_computed, request.pages, request.output_placeholders
            if not request.is_plain:
                self._begin_span(request, position + 1, first + len(tokens))
                self._want_logprobs(request)
            tokens.append(placeholders[0] if placeholders else request.tokens[position])
            positions.append(position)
            slots.append(pages[position // size] * size + position % size)
            tables.append(pages)
            seeds.append(request.noise_seed)
            sampling.append(request.fixed_metadata or request.sampling_metadata(position))
            placeholders.append(placeholder)
            placeholder -= 1
            request.num_computed = request.next_output = position + 1
        step.tokens += packed_integers(tokens)
        step.positions += packed_integers(positions)
        step.slots += packed_integers(slots)
        step.table_starts += packed_integers([*accumulate(map(len, tables), initial=len(step.pages))][:-1])
        step.pages.frombytes(b"".join(tables))
        step.logits_indexes += consecutive(first, len(step.tokens))
        step.uniforms += uniforms(seeds, positions)
        self._for_logits += requests

    def add_drafts(self, request: Request, tokens: list[int]) -> None:
        """Add draft tokens straight after `add_tokens`. The request may have been given more pages for them."""
        if not tokens:
            return
        step, start, table = self.step, request.num_computed, self.step.table_starts[-1]
        self._begin_span(request, start + len(tokens), len(step.tokens))
        request.num_draft_tokens, request.steady_until = len(tokens), 0
        step.pages += request.pages[len(step.pages) - table :]
        step.slots.extend(self._pool.slots(request.pages, start, start + len(tokens)))
        for position, token in enumerate(tokens, start):
            request.output_placeholders[-1] = token
            step.tokens.append(token)
            step.positions.append(position)
            step.table_starts.append(table)
            self._add_output(request, position, len(step.tokens) - 1)

    def _add_embeddings(self, request: Request, end: int) -> int:
        """Add the media embeddings of the tokens to come. Returns `end`, moved on if it splits a bidirectional run.

        A cache hit may end inside such a run, since the cached part was computed with the whole run in sight.
        """
        step, start = self.step, request.num_computed
        for item, runs in request.prompt.media:
            row = 0
            for first, length in runs:
                if request.bidirectional and first < end < first + length:
                    end = min(first + length, request.length)
                low, high = max(first, start), min(first + length, end)
                if low < high:
                    at, rows = len(step.tokens) + low - start, request.embeddings[item.key]
                    step.embeddings.append(InputEmbeddings(at, rows, row + low - first, row + high - first))
                    if request.bidirectional:
                        step.bidirectional.append((at, high - low))
                row += length
        if end >= request.prompt_length:
            request.embeddings = {}
        return end

    def _begin_span(self, request: Request, end: int, at: int) -> None:
        """Describe the tokens from index `at`, and count them as computed."""
        describe_span(self.step, request, request.num_computed, end, at)
        request.num_computed = end

    def _add_output(self, request: Request, position: int, at: int) -> None:
        """Ask for the output at one of the request's positions, which is token `at` of the step."""
        step, request.next_output = self.step, position + 1
        if request.wants_states:
            self._for_states.append(request)
            step.state_indexes.append(at)
            return
        self._for_logits.append(request)
        step.sampling.append(request.sampling_metadata(position))
        step.uniforms.append(request.uniform())
        if request.generates and position + 1 >= len(request.tokens):
            request.output_placeholders.append(~len(step.logits_indexes))
        step.logits_indexes.append(at)
        self._want_logprobs(request)

    def _want_logprobs(self, request: Request) -> None:
        if request.sampling.logprobs is not None:
            self.step.top_logprobs = max(self.step.top_logprobs or 0, request.sampling.logprobs)


def describe_span(step: Step, request: Request, start: int, end: int, at: int) -> None:
    """Record the RoPE positions and the adapter of a request's positions, which are the step's tokens from `at`."""
    if known := request.mrope_positions:
        shift = max(known[-1]) + 1 - len(known)  # later tokens go on from the prompt's largest position
        later = [(position + shift,) * 3 for position in range(max(start, len(known)), end)]
        step.mrope_positions.append((at, known[start:end] + later))
    if request.has_long_rope:
        step.long_context.append((at, end - start))
    if request.prompt.adapter:
        step.adapters.setdefault(request.prompt.adapter, []).extend(range(at, at + end - start))
