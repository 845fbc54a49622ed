"""The tokens of a list of choices as a tree, so that choices which start alike share their work."""

from dataclasses import dataclass, field

from pipeline.engine.params import Choices


@dataclass(eq=False, slots=True)
class Node:
    """The place after some tokens. Computing it gives the logprobs of its children."""

    children: dict[int, "Node"] = field(default_factory=dict)
    endings: tuple[int, ...] = ()  # the choices that end here
    # The rest are only for a node with children.
    branch: int = 0  # the one that computes it
    first_choice: int = 0  # of those that go on past it
    max_length: int = 0  # of the same


class Trie:
    """The tree, cut into branches that together compute each inner node once. A choice's score is over its length."""

    def __init__(self, choices: Choices, lengths: tuple[int, ...] = ()) -> None:
        if not choices or not all(choices):
            raise ValueError("there must be a choice, and each needs at least one token")
        self.choices, self.lengths, self.root = choices, lengths or (1,) * len(choices), Node()
        # A branch is the tokens of a path from the root, and the nodes at its end that no earlier branch has.
        # They are in depth-first order, so each finds its prefix cached by the one before.
        self.branches: list[tuple[tuple[int, ...], list[Node]]] = []
        self.fork_depths: list[set[int]] = []  # for each branch, the depths at which later ones leave its own nodes
        self.paths: list[list[Node]] = [[] for _ in choices]  # each choice's nodes
        for index in sorted(range(len(choices)), key=choices.__getitem__):
            self._add(index, choices[index])
        # What the branches compute. A choice's last token is only read from the logits before it.
        self.num_tokens = sum(len(new_nodes) for _, new_nodes in self.branches) - 1

    def _add(self, index: int, tokens: tuple[int, ...]) -> None:
        node, new_nodes = self.root, []
        for token in tokens:
            if not node.children:
                new_nodes.append(node)
                node.branch, node.first_choice = len(self.branches), index
            node.first_choice = min(node.first_choice, index)
            node.max_length = max(node.max_length, self.lengths[index])
            node = node.children.setdefault(token, Node())
            self.paths[index].append(node)
        node.endings += (index,)
        if new_nodes:
            if (depth := len(tokens) - len(new_nodes) - 1) >= 0:  # of the last node that an earlier branch computes
                self.fork_depths[[self.root, *self.paths[index]][depth].branch].add(depth)
            self.branches.append((tokens[:-1], new_nodes))
            self.fork_depths.append(set())
