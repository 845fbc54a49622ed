"""Gives a request the embeddings of its media as it is admitted, and has the next requests' media decoded ahead."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from pipeline.engine.request import Request

if TYPE_CHECKING:  # it imports torch
    from pipeline.engine.embedder import MediaEmbedder


def encode_media(embedder: "MediaEmbedder | None", waiting: Sequence[Request], num_cached: int) -> None:
    """Encode the items of the first waiting request that its cache hit does not cover. May raise `RowError`."""
    request, prompt = waiting[0], waiting[0].prompt
    if not (embedder and prompt.media):
        return
    if request.admitted_at is None:
        positions = embedder.mrope_positions(len(request.group.prompt.tokens), prompt.media)  # without a choice's
        for sample in (request, *request.forks):
            sample.mrope_positions = positions
    request.bidirectional = embedder.bidirectional
    items = [item for item, runs in prompt.media if sum(runs[-1]) > num_cached]
    for index, item in enumerate(items):
        embedder.expect(chain(items[index:], upcoming_items(islice(waiting, 1, None))))
        request.embeddings[item.key] = embedder.rows(item)


def upcoming_items(waiting: Iterable[Request]) -> Iterator[Any]:
    """The items of the requests that have never run. Those of the others are likely to be in the KV cache."""
    return (item for request in waiting if request.admitted_at is None for item, _ in request.prompt.media)
