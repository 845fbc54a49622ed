"""Opens audio and video with FFmpeg, which may read only the bytes it is given. Also the limits of all decoders."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from pipeline.core.options import MediaOptions
from pipeline.errors import RowError, first_line

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.stream import Stream

# Only formats that hold their own data. Playlists and scripts name other files and URLs.
_DEMUXERS = (
    "aac,ac3,aiff,amr,ape,apng,asf,au,avi,caf,dts,dv,eac3,flac,flv,gif,h264,hevc,ivf,m4v,matroska,mov,mp3,mpeg,"
    "mpegts,mpegvideo,mxf,nistsphere,nut,obu,ogg,rm,tta,w64,wav,wv,yuv4mpegpipe"
)
_CONFINED = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "none"}
HEIC = re.compile(rb".{4}ftyp(hei[cxms]|mif1(?!.{0,32}avif))", re.DOTALL)
NO_HEIC = "HEIC pictures are not supported; convert them to JPEG, with sips on a Mac or heif-convert on Linux"


@contextmanager
def failing_as(what: str) -> Iterator[None]:
    """Turn any exception into a row error, since damaged input makes decoders raise nearly anything."""
    try:
        yield
    except RowError:
        raise
    except Exception as error:
        raise RowError(f"{what}: {getattr(error, 'strerror', None) or first_line(error)}") from None


def check_pixels(width: int, height: int, options: MediaOptions) -> None:
    if width * height > options.max_pixels:
        raise RowError(f"{width}x{height} is more than media.max_pixels={options.max_pixels}")


def check_seconds(seconds: float, options: MediaOptions) -> None:
    if seconds > options.max_seconds:
        raise RowError(f"it lasts longer than media.max_seconds={options.max_seconds}")


@contextmanager
def open_container(data: bytes) -> Iterator["InputContainer"]:
    import av  # here, so that jobs without media do not wait for it

    if not data:
        raise RowError("the file is empty")
    if HEIC.match(data):  # FFmpeg would give one tile of it as a clip
        raise RowError(NO_HEIC)
    # Before version 19, which has no such argument, PyAV fails on a tag that is not UTF-8.
    tags: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
    with failing_as("it is damaged, or not in a supported media format"):
        container = av.open(_Bytes(data), "r", container_options=_CONFINED, **tags)
    with container:
        yield container


def video_track(container: "InputContainer") -> "Stream | None":
    """The first video track that is not cover art."""
    tracks = container.streams.video
    return next((track for track in tracks if not track.disposition & track.disposition.attached_pic), None)


def frames_of(container: "InputContainer", track: "Stream", options: MediaOptions) -> Iterator[Any]:
    """Yield every frame that decodes, so that damage or a truncated end loses only its own frames."""
    from av import FFmpegError, time_base

    if track.codec_context is None:
        raise RowError(f"there is no decoder for its {track.type} track")
    stated = track.duration * track.time_base if track.duration and track.time_base else None
    check_seconds(float(stated or (container.duration or 0) / time_base), options)
    track.codec_context.thread_count = 1  # with threads, the way that damage is concealed depends on timing
    decoder: Any = track.codec_context
    # PyAV raises IndexError when a track appears in the middle of a file.
    with suppress(FFmpegError, IndexError):
        for packet in container.demux(track):
            if packet.size:
                with suppress(FFmpegError):
                    yield from decoder.decode(packet)
    with suppress(FFmpegError):
        yield from decoder.decode(None)


class _Bytes(io.BytesIO):
    def seek(self, offset: int, whence: int = 0, /) -> int:
        """Return -1 for a bad offset, as FFmpeg expects. PyAV would print an exception, and raise it later."""
        try:
            return super().seek(offset, whence)
        except (ValueError, OverflowError):
            return -1
