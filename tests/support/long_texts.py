"""Texts that are hard to split."""

from hypothesis import strategies as st

SPECIAL = ["<|im_end|>", "[SEP]", "[CLS]", "</s>"]
PARTS = [
    *("The cat sat on the mat. ", "word ", "Why? ", "abcdefghij", "x" * 130, "12345", '"\\'),
    *(" ", "\n", "\n\n", "\r\n", "\t", " " * 70, "\u00a0", "\u200b", "\0"),
    *("漢字と仮名。", "한국어", "ภาษาไทย", "e\u0301", "\u0301" * 9, "ﬁ", "😀", "👨\u200d👩\u200d👧", "🇫🇷", "👍🏽"),
    *SPECIAL,
]
_runs = st.tuples(st.sampled_from(PARTS), st.sampled_from([1, 1, 2, 7, 20]))
texts = st.lists(_runs, min_size=1, max_size=12).map(lambda runs: "".join(part * times for part, times in runs))
