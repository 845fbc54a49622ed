"""The rules for timestamp tokens, and the segments that they mark."""

import random
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import WhisperTimeStampLogitsProcessor

from pipeline.engine.timestamps import Segment, TimestampRules, fit_to_sounds, read_segments
from pipeline.models.families.media import Timestamps

END, NO_TIMESTAMPS, ZERO = 20, 23, 24
# A step is a second, of ten samples.
TIMESTAMPS = Timestamps(ZERO, step=10, rate=10, latest_first=3, text_end=END, no_speech=None)


def at(seconds):
    return ZERO + seconds


def test_the_rules_forbid_what_those_of_transformers_do():
    config = SimpleNamespace(no_timestamps_token_id=NO_TIMESTAMPS, eos_token_id=END, max_initial_timestamp_index=3)
    theirs, ours = WhisperTimeStampLogitsProcessor(config, 2), TimestampRules(TIMESTAMPS, 2, (5, NO_TIMESTAMPS))()
    chance = np.random.default_rng(0)
    for _ in range(60):
        tokens = [21, 22]
        while tokens[-1] != END and len(tokens) < 20:
            logits = chance.normal(0, 3, at(31)).astype(np.float32)
            scores = torch.tensor(logits).index_fill(0, torch.tensor(5), -torch.inf)
            expected = theirs(torch.tensor([tokens]), scores[None])[0].numpy()
            assert np.array_equal(ours(tokens, logits), expected)
            tokens.append(int(expected.argmax()))


@pytest.mark.parametrize(
    ("tokens", "sounds", "segments", "rest"),
    [
        ([at(0), 1, at(4), at(5), 2, at(9), END], [(100, 195)], [(100, 140, [1]), (150, 190, [2])], None),
        ([at(0), 1, at(4), END], [(100, 195)], [(100, 140, [1])], (140, 200)),
        ([at(0), 1, at(4), END], [(100, 143), (150, 153)], [(100, 140, [1])], (143, 200)),
        ([at(0), 1, at(9), at(9), END], [(100, 198)], [(100, 190, [1])], (190, 200)),
        ([at(0), 1, at(4), at(4), 2, END], [(100, 195)], [(100, 140, [1])], (140, 200)),
        ([at(0), 1, at(4), at(4), 2, END], [(100, 140)], [(100, 140, [1]), (140, 200, [2])], None),
        ([at(0), 1, at(1), END], [(106, 195)], [(100, 110, [1])], (110, 200)),
        ([at(1), 1, 2, END], [(100, 195)], [(110, 200, [1, 2])], None),
        ([at(0), 1, at(30), END], [(100, 200)], [(100, 200, [1])], None),
    ],
    ids=["whole", "early", "missed word", "opened", "open", "open at the end", "brief", "never closed", "too late"],
)
def test_a_pass_leaves_no_sound_unheard(tokens, sounds, segments, rest):
    item = SimpleNamespace(samples=(100, 200), sounds=sounds)
    reading = read_segments(tokens, item, TIMESTAMPS, may_go_on=True)
    assert (reading.segments, reading.rest) == (segments, rest)


def test_segments_lose_the_pauses_and_the_slivers_of_their_neighbours():
    segments = [Segment(0, 37, [1]), Segment(37, 100, [2])]
    assert fit_to_sounds(segments, [(15, 40), (58, 80)], 10) == [(15, 40, [1]), (58, 80, [2])]


def test_fitted_segments_are_in_order_and_keep_every_word():
    chance = random.Random(0)
    for _ in range(500):
        edges = sorted(chance.sample(range(100), 2 * chance.randint(1, 5)))
        times = sorted(chance.choices(range(101), k=2 * chance.randint(1, 8)))
        segments = [Segment(*times[2 * word : 2 * word + 2], [word]) for word in range(len(times) // 2)]
        fitted = fit_to_sounds(segments, list(zip(edges[::2], edges[1::2], strict=True)), 10)
        assert [word for segment in fitted for word in segment.tokens] == list(range(len(segments)))
        assert all(edges[0] <= start < end <= edges[-1] for start, end, _ in fitted)
        assert all(first.end <= second.start for first, second in pairwise(fitted))
