"""Pictures, sounds and videos as bytes, made with the real codecs."""

import io
import random
import wave
from fractions import Fraction

import numpy as np
from PIL import Image


def picture(seed=0, size=(48, 32)):
    """Blocks of random colour: each seed, turn and flip looks different."""
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)


def encoded(image, format="PNG", **settings):
    image.save(sink := io.BytesIO(), format, **settings)
    return sink.getvalue()


def paged(images, format="PDF", **settings):
    """A PDF, TIFF or animated GIF with a page for each image."""
    first, *rest = (image.copy() for image in images)  # Pillow leaves one format's settings on them for the next
    return encoded(first, format, save_all=True, append_images=rest, **settings)


def tone(seconds=1.0, rate=16_000, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def wav(samples, rate=16_000):
    """16-bit PCM, from one channel of floats or a list of channels."""
    import av  # noqa: F401 (without it a job would only fail the row, and the test would not be skipped)

    channels = np.atleast_2d(samples)
    with wave.open(sink := io.BytesIO(), "wb") as file:
        file.setparams((len(channels), 2, rate, 0, "NONE", ""))
        file.writeframes(np.rint(channels.T * 32767).astype("<i2").tobytes())
    return sink.getvalue()


def sound(samples, rate=16_000, format="flac", codec="flac", cover=None):
    """Mono floats in any codec, with a picture as cover art if one is given."""
    import av  # here, so that tests of pictures run without it

    with av.open(sink := io.BytesIO(), "w", format) as container:
        track = container.add_stream(codec, rate, layout="mono")
        if cover:
            art = container.add_stream("png", width=cover.width, height=cover.height, pix_fmt="rgb24")
            art.disposition = av.stream.Disposition.attached_pic
            container.mux([*art.encode(av.VideoFrame.from_image(cover)), *art.encode()])
        _add_samples(container, track, samples, rate)
    return sink.getvalue()


def video(images, rate=10, format="mp4", codec="libx264", times=None, rotation=0, samples=None, **muxing):
    """`times` in seconds makes the rate variable, `rotation` is anticlockwise, and `samples` are at 16 kHz."""
    import av

    with av.open(sink := io.BytesIO(), "w", format, options=muxing) as container:
        track = container.add_stream(codec, rate, width=images[0].width, height=images[0].height)
        track.codec_context.thread_count = 1
        if times:
            track.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            track.set_display_rotation(rotation)
        if samples is not None:
            _add_samples(container, container.add_stream("aac", 16_000, layout=_layout(samples)), samples, 16_000)
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_image(image)
            frame.pts = round(times[index] * 1000) if times else index
            frame.time_base = Fraction(1, 1000) if times else 1 / Fraction(rate)
            container.mux(track.encode(frame))
        container.mux(track.encode())
    return sink.getvalue()


def damaged(data, count):
    """Copies with flipped bytes, mostly in the header, or a cut tail. The same ones every time."""
    chance = random.Random(0)
    for _ in range(count):
        copy = bytearray(data)
        for _ in range(chance.randint(1, 6)):
            copy[chance.randrange(min(len(copy), chance.choice([64, 512, len(copy)])))] = chance.randrange(256)
        yield bytes(copy if chance.random() < 0.7 else data[: chance.randrange(len(data))])


def _layout(samples):
    return "mono" if np.ndim(samples) == 1 else "stereo"


def _add_samples(container, track, samples, rate):
    import av

    interleaved = np.asarray(samples, np.float32).T.reshape(1, -1)
    frame = av.AudioFrame.from_ndarray(interleaved, format="flt", layout=_layout(samples))
    frame.sample_rate, frame.pts = rate, 0
    container.mux([*track.encode(frame), *track.encode()])
