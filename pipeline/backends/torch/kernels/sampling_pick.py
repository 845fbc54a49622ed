"""The last kernel of sampling. One program takes a row from its chunks' statistics to its token and its logprobs."""

import triton
import triton.language as tl

from pipeline.backends.torch.kernels.sampling_scores import (
    ASKED,
    FIRST_AT_PEAK,
    INFINITY,
    IS_PROCESSED,
    IS_RANDOM,
    LOWEST,
    MIN_P,
    PEAK,
    RAW_LOWEST,
    RAW_PEAK,
    RAW_TOTAL,
    STATISTICS,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    TOTAL,
    UNIFORM,
    entry,
    open_row,
    raw_logits,
    read_tile,
)
from pipeline.backends.torch.kernels.sampling_search import (
    Prefix,
    Search,
    list_words,
    listed_tile,
    running_sums,
    shortest_prefix,
    weight,
)

# A row of the results, all in 32 bits. After these come its top tokens and then their logprobs, in no order.
TOKEN, IS_FINITE, LOGPROB, NUM_TOP = map(tl.constexpr, range(4))
FIRST_TOP = tl.constexpr(4)
LOG_OF_LEAST_WEIGHT = tl.constexpr(-87.0)  # a smaller weight is zero in float32
JUST_PAST = tl.constexpr(1 + 2**-23)


@triton.jit(do_not_specialize=["has_masks", "top"])
def pick(
    inputs, scale, soft_cap, has_masks, top, statistics, maxima, raw_maxima, words, results, asked, sizes: tl.constexpr
):
    """`top` is how many of the likeliest tokens to report, or -1 if no logprob is wanted."""
    table, index, chunks = inputs.table, tl.program_id(0).to(tl.int64), tl.arange(0, sizes.padded_chunks)
    row = open_row(inputs, scale, soft_cap, has_masks, index >= 0, sizes)
    statistics += index * STATISTICS * sizes.chunks
    results += index * (FIRST_TOP + 2 * tl.maximum(top, 0))
    offset = index * sizes.words
    maxima, raw_maxima, words = maxima + offset, raw_maxima + offset, words + offset

    peaks, temperature = _of_chunks(statistics, PEAK, -INFINITY, sizes), entry(table, TEMPERATURE)
    peak = tl.max(peaks)
    firsts = _of_chunks(statistics, FIRST_AT_PEAK, 0, sizes).to(tl.int32)
    token = tl.min(tl.where((peaks == peak) & (chunks < sizes.chunks), firsts, sizes.vocabulary - 1))
    search = Search(maxima, words, tl.where(peak > -INFINITY, peak, 0), 1 / temperature)
    masses = _of_chunks(statistics, TOTAL, 0, sizes) * weight(search, peaks)
    total = tl.sum(masses)
    is_sound = (total > 0) & (total < INFINITY)  # its logits are finite, and its mask allows a token

    lowest = tl.min(_of_chunks(statistics, LOWEST, INFINITY, sizes))
    endless = tl.full((), INFINITY, tl.float32)
    kept = Prefix(tl.maximum(lowest, peak + LOG_OF_LEAST_WEIGHT * temperature), endless, endless, total)
    if is_sound & (entry(table, IS_RANDOM) != 0):
        token, kept = _draw(row, search, kept, masses, token, table, sizes)
    tl.store(results + TOKEN, token)
    tl.store(results + IS_FINITE, (total < INFINITY).to(tl.int32))

    if top >= 0:
        raw_peaks = _of_chunks(statistics, RAW_PEAK, -INFINITY, sizes)
        raw_peak = tl.max(raw_peaks)
        raw_total = tl.sum(_of_chunks(statistics, RAW_TOTAL, 0, sizes) * tl.exp(raw_peaks - raw_peak))
        _report_asked(row, table, raw_peak, tl.log(raw_total), asked, sizes)
        is_processed = entry(table, IS_PROCESSED) != 0
        if not is_processed:
            search = Search(raw_maxima, words, raw_peak, tl.full((), 1, tl.float32))
            kept = Prefix(tl.min(_of_chunks(statistics, RAW_LOWEST, INFINITY, sizes)), endless, endless, raw_total)
        reported = open_row(inputs, scale, soft_cap, has_masks, is_processed, sizes)
        _report(reported, search, kept, token, tl.where(is_sound, top, 0), results, sizes)


@triton.jit
def _of_chunks(statistics, which: tl.constexpr, padding: tl.constexpr, sizes: tl.constexpr):
    chunks = tl.arange(0, sizes.padded_chunks)
    return tl.load(statistics + which * sizes.chunks + chunks, chunks < sizes.chunks, padding)


@triton.jit
def _draw(row, search, kept, masses, likeliest, table, sizes: tl.constexpr):
    """The sampled token, and the prefix that top-k, top-p and min-p keep. `masses` are those of the row's chunks."""
    top_k, top_p, min_p = entry(table, TOP_K), entry(table, TOP_P), entry(table, MIN_P)
    temperature, uniform = entry(table, TEMPERATURE), entry(table, UNIFORM)
    is_ranked, found, listed = (top_k > 0) | (top_p < 1), kept, 0
    # The three cut-offs, and then a draw among ranked tokens, are each a prefix. One loop keeps the code small.
    for stage in range(4):
        is_wanted, target, least_weight = is_ranked, uniform * kept.mass * JUST_PAST, tl.zeros((), tl.float32)
        if stage == 0:
            is_wanted, target = top_k > 0, top_k
        elif stage == 1:  # the tokens below this weight have less than 1 - top_p together
            is_wanted, target, least_weight = top_p < 1, top_p * kept.mass, (1 - top_p) * kept.mass / sizes.vocabulary
        elif stage == 2:
            is_wanted, target, least_weight = min_p > 0, tl.full((), INFINITY, tl.float32), min_p
        if is_wanted:
            floor = search.peak + tl.minimum(tl.log(least_weight), 0) * temperature
            found, listed = shortest_prefix(row, search, kept, floor, target, stage == 0, sizes)
            if stage < 3:
                kept = found

    target = tl.where(is_ranked, found.ties - 1, uniform * kept.mass)
    if listed == 0:  # nothing was cut off, so the chunks' masses say which one holds the token
        chunks, ends = tl.arange(0, sizes.padded_chunks), tl.cumsum(masses, 0)
        last = tl.max(tl.where(masses > 0, chunks, 0))
        chunk = tl.min(tl.where((ends > target) & (masses > 0), chunks, last))
        target -= tl.sum(tl.where(chunks < chunk, masses, 0))
        first = chunk * (sizes.chunk // 4)
        listed = list_words(search, kept.score, first, tl.minimum(first + sizes.chunk // 4, sizes.words), sizes)
    return _walk(row, search, listed, found.score, is_ranked, target, likeliest, sizes), kept


@triton.jit
def _walk(row, search, listed, score, counts_ties, target, token, sizes: tl.constexpr):
    """The first listed token at which a running sum passes `target`, or else the last that adds to it.

    The sum is of the weights of those that reach `score`, or with `counts_ties` a count of those that equal it.
    """
    at = 0
    while at < listed:
        tokens, scores = listed_tile(row, search, at, listed, sizes)
        weights = tl.where(scores >= score, weight(search, scores), 0)
        measures = tl.where(counts_ties, (scores == score).to(tl.float32), weights)
        # A parallel sum may rise by a rounding error where the measure is zero.
        first = tl.min(tl.where((running_sums(measures) > target) & (measures > 0), tokens, sizes.vocabulary))
        if first < sizes.vocabulary:
            token, at = first, listed
        else:
            last = tl.max(tl.where(measures > 0, tokens, -1))
            token, target, at = tl.where(last < 0, token, last), target - tl.sum(measures), at + sizes.tile
    return token


@triton.jit
def _report_asked(row, table, peak, log_total, asked, sizes: tl.constexpr):
    at, end, start = entry(table, ASKED), entry(table, ASKED, 1), tl.load(table + ASKED * (tl.num_programs(0) + 1))
    while at < end:
        places = at + tl.arange(0, sizes.tile)
        logits = raw_logits(row, tl.load(table + places, places < end, 0), places < end)
        tl.store(asked + places - start, logits - peak - log_total, places < end)
        at += sizes.tile


@triton.jit
def _report(row, search, kept, token, top, results, sizes: tl.constexpr):
    """Store the token's logprob among those `kept`, and the `top` likeliest of them with theirs."""
    log_total, group = tl.log(kept.mass), token // 8 + tl.arange(0, 1)
    tokens, _, _, own = read_tile(row, group, group >= 0, sizes)
    logprob = (tl.max(tl.where(tokens == token, own, -INFINITY)) - search.peak) * search.sharpness - log_total
    tl.store(results + LOGPROB, logprob.to(tl.int32, bitcast=True))
    count = 0
    if top > 0:
        best, listed = shortest_prefix(row, search, kept, kept.score, top.to(tl.float32), top > 0, sizes)
        count = best.count.to(tl.int32)
        next_above, next_tie, at = 0, count - best.ties.to(tl.int32), 0
        while at < listed:
            tile_tokens, scores = listed_tile(row, search, at, listed, sizes)
            is_above, is_tie = scores > best.score, scores == best.score
            sums = running_sums(is_above.to(tl.int32) + (is_tie.to(tl.int32) << 16))  # two counts in one scan
            places = tl.where(is_above, next_above + (sums & 0xFFFF), next_tie + (sums >> 16)) - 1
            is_best = (is_above | is_tie) & (places < tl.minimum(count, top))
            logprobs = ((scores - search.peak) * search.sharpness - log_total).to(tl.int32, bitcast=True)
            tl.store(results + FIRST_TOP + places, tile_tokens, is_best)
            tl.store(results + FIRST_TOP + top + places, logprobs, is_best)
            both = tl.max(sums)
            next_above, next_tie, at = next_above + (both & 0xFFFF), next_tie + (both >> 16), at + sizes.tile
    tl.store(results + NUM_TOP, count)
