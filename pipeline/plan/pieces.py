"""How long a piece may be: it must fit in the prompt of each task that reads it, beside that task's answer."""

from pipeline.errors import Refusal, RowError
from pipeline.plan.plan import Plan, PlannedStage, PlannedTask
from pipeline.prompts.tokenized_prompt import Cells, TokenizedPrompt
from pipeline.tables.columns import cell_names
from pipeline.tables.pieces import PIECE_TEXT, piece_cells

PROBE = "x"  # a piece of one token


def fitting_prompt(task: PlannedTask, cells: Cells) -> TokenizedPrompt | None:
    """The prompt, or None if it is too long to leave room for its answer.

    Any `RowError` counts as too long, so the caller must first check that the cells work with a shorter text.
    """
    try:
        prompt = task.prompts.build(cells)
    except RowError:
        return None
    return None if prompt.truncated or len(prompt.ids) > task.prompt_tokens else prompt


class PieceLimits:
    """The limits on the pieces of one split node."""

    def __init__(self, plan: Plan, split: PlannedStage) -> None:
        assert split.plan.split
        self.options, self._node = split.plan.split, split.name
        configs = [stage.plan.config for stage in plan.stages.values() if stage.split is split]
        self._all_tasks = [plan.tasks[config.name] for config in configs if config]
        piece = {self.options.column, PIECE_TEXT.name}
        self._readers = [task for task in self._all_tasks if not piece.isdisjoint(task.prompts.columns)]
        # Other prompts hold an answer about the piece, or the conversation so far, so they cannot be measured yet.
        known = set(cell_names(split.schema))
        self._tasks = [
            task for task in self._readers if known.issuperset(task.prompts.columns) and not task.config.follows
        ]
        self.checkpoint = (self._readers or [plan.first_task])[0].config.checkpoint  # whose tokens are counted
        self.tokens = self.options.tokens or min((task.prompt_tokens for task in self._tasks), default=0)
        read = {self.options.column, *(name for task in self._tasks for name in task.prompts.columns)}
        self.columns = [name for name in cell_names(split.upstream.schema) if name in read]  # of the row that is split

    def check(self) -> None:
        column, overlap = self.options.column, self.options.overlap
        if self._all_tasks and not self._readers:
            raise Refusal(
                f"The node {self._node!r} splits {column!r}, and no prompt after it has the piece. "
                f"Put {{{{ {PIECE_TEXT.name} }}}} in prompt.template, or name another column in split.column."
            )
        if not self.tokens:
            raise Refusal(f"No prompt says how long the pieces of {self._node!r} may be. Set split.tokens.")
        for task in self._tasks:
            if self.tokens > task.prompt_tokens:
                raise Refusal(
                    f"split.tokens is {self.tokens}, and a prompt of {task.config.checkpoint.name} has room for "
                    f"{task.prompt_tokens} tokens here. Lower it, or leave it out to get what fits."
                )
        if 2 * overlap > self.tokens:
            raise Refusal(f"split.overlap is {overlap}, and may be at most half of a piece's {self.tokens} tokens.")

    def tokens_for(self, row: Cells) -> int:
        """The most tokens of a piece of this row, whose other cells may be in the prompts too. Raises `RowError`."""
        cells, tokens = {**row, **piece_cells(self.options.column, PROBE, 0, 1, 0, 1)}, self.tokens
        for task in self._tasks:
            taken = len(task.prompts.build(cells).ids) - 1
            if (tokens := min(tokens, task.prompt_tokens - taken)) <= 0:
                raise RowError(f"the prompt of {task.config.name} has {taken} tokens, which leaves no room for a piece")
        return tokens

    def fits(self, row: Cells, text: str, start: int, end: int) -> bool:
        # The piece's number and the count are not yet known, and neither has more digits than the text's length.
        cells = {**row, **piece_cells(self.options.column, text, start, end, len(text), len(text))}
        return all(fitting_prompt(task, cells) for task in self._tasks)
