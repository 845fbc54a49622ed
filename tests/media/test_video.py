import io

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pipeline.core.options import MediaOptions
from pipeline.errors import RowError
from pipeline.media.video import Clip, decode_frames, measure_clip, pick_frames, share_frames
from tests.support.media import damaged, paged, picture, sound, tone, video

OPTIONS = MediaOptions()
FORMATS = [("mp4", "libx264"), ("webm", "libvpx-vp9"), ("avi", "libx264"), ("mpegts", "libx264"), ("h264", "libx264")]


def numbered(count, size=(48, 32)):
    return [Image.new("RGB", size, (10 * number,) * 3) for number in range(count)]


def sampled(data, budget=8, options=OPTIONS):
    """The numbers of the frames that a row would use."""
    clip = measure_clip(data, options)
    frames = list(decode_frames(data, pick_frames(clip, *share_frames([clip], budget)), options))
    assert {(frame.mode, frame.size) for frame in frames} == {("RGB", (clip.width, clip.height))}
    return [round(np.mean(frame) / 10) for frame in frames]


def steady(frames, rate=10):
    return Clip(8, 8, tuple(round(index / rate, 3) for index in range(frames)), frames / rate)


@pytest.mark.parametrize(("format", "codec"), FORMATS)
def test_frames_are_counted_timed_and_sampled(format, codec):
    data = video(numbered(22), format=format, codec=codec)
    assert measure_clip(data, OPTIONS) == Clip(48, 32, steady(22).times, 2.2)
    assert sampled(data) == [0, 3, 6, 9, 12, 15, 18, 21]


@pytest.mark.parametrize("count", [1, 3])
def test_a_short_clip_gives_what_it_has(count):
    assert sampled(video(numbered(count))) == list(range(count))


def test_a_variable_rate_is_sampled_by_time():
    data = video(numbered(14), times=[number / 100 for number in range(10)] + [1, 2, 3, 4])
    assert sampled(data, 5) == [0, 10, 11, 12, 13]


def test_a_stream_without_a_duration_is_read_and_limited():
    data = video(numbered(22), format="webm", codec="libvpx", live="1")
    assert av.open(io.BytesIO(data)).duration is None
    assert sampled(data, 2) == [0, 21]
    with pytest.raises(RowError, match=r"media\.max_seconds"):
        measure_clip(data, MediaOptions(max_seconds=1))


@pytest.mark.parametrize("format", ["matroska", "avi", "mpegts"])
def test_what_decodes_of_a_cut_tail_is_used(format):
    data = video([picture(seed, (96, 64)) for seed in range(40)], format=format, codec="mpeg4")
    cut = data[: len(data) * 2 // 3]
    assert 15 < len(measure_clip(cut, OPTIONS).times) < 30
    assert len(sampled(cut)) == 8


def test_joined_recordings_go_on_in_time_at_the_first_size():
    data = video(numbered(5), format="mpegts") + video(numbered(5, (64, 64)), format="mpegts")
    assert measure_clip(data, OPTIONS) == Clip(48, 32, steady(10).times, 1.0)
    assert sampled(data, 10) == [0, 1, 2, 3, 4] * 2


def test_a_frame_larger_than_the_first_meets_the_limit():
    data = video(numbered(25), format="h264") * 4 + video(numbered(1, (64, 64)), format="h264")
    with pytest.raises(RowError, match=r"64x64 is more than media\.max_pixels"):
        measure_clip(data, MediaOptions(max_pixels=48 * 32))


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_a_phone_clip_is_turned_upright(degrees):
    upright = picture(size=(96, 64))
    data = video([upright.rotate(-degrees, expand=True)], rotation=degrees)
    clip, (frame,) = measure_clip(data, OPTIONS), decode_frames(data, [0], OPTIONS)
    assert (clip.width, clip.height) == frame.size == (96, 64)
    assert np.abs(np.asarray(frame).astype(int) - np.asarray(upright)).mean() < 10


def test_an_animated_gif_is_a_clip_on_white():
    assert sampled(paged(numbered(4), "GIF", duration=50)) == [0, 1, 2, 3]
    (frame,) = decode_frames(paged([Image.new("RGBA", (8, 8))], "GIF"), [0], OPTIONS)
    assert frame.getpixel((4, 4)) == (255, 255, 255)


def test_a_song_with_cover_art_is_no_clip():
    with pytest.raises(RowError, match="no video track"):
        measure_clip(sound(tone(), cover=picture()), OPTIONS)


@pytest.mark.parametrize(
    "script",
    [
        "ffconcat version 1.0\nfile other.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nfile://{folder}/other.ts\n#EXT-X-ENDLIST\n",
    ],
    ids=["concat", "playlist"],
)
def test_files_that_a_playlist_names_are_not_opened(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.ts").write_bytes(video(numbered(10), format="mpegts"))
    (tmp_path / "list.m3u8").write_text(script.format(folder=tmp_path))
    with av.open("list.m3u8") as unconfined:
        assert len(list(unconfined.decode(video=0))) == 10
    with pytest.raises(RowError, match="not in a supported"):
        measure_clip((tmp_path / "list.m3u8").read_bytes(), OPTIONS)


@pytest.mark.parametrize(("format", "codec"), FORMATS)
def test_damage_gives_the_counted_frames_or_a_row_error(format, codec, capfd):
    options, failures = MediaOptions(max_pixels=2**18), 0
    for data in damaged(video([picture(seed) for seed in range(6)], format=format, codec=codec), 50):
        try:
            clip = measure_clip(data, options)
        except RowError:
            failures += 1
        else:
            assert clip.times[0] == 0 and (np.diff([*clip.times, clip.seconds]) > 0).all()
            assert len(sampled(data, 8, options)) == min(len(clip.times), 8)
    assert failures < 50
    assert capfd.readouterr().out == ""


def test_the_budget_is_shared_by_length():
    assert share_frames([steady(100), steady(200)], 30) == [10, 20]
    assert share_frames([steady(2), steady(5000)], 30) == [1, 29]
    assert share_frames([steady(3, rate=0.1), steady(100), steady(200)], 30) == [3, 9, 18]
    assert share_frames([steady(3), steady(1)], 30) == [3, 1]
    assert share_frames([], 30) == []
    with pytest.raises(RowError, match=r"media\.max_frames"):
        share_frames([steady(9)] * 3, 2)


@given(st.integers(1, 400), st.integers(1, 64), st.sampled_from([10, 24, 29.97, 60]))
def test_a_constant_rate_is_sampled_as_linspace_does(frames, count, rate):
    count = min(count, frames)
    assert pick_frames(steady(frames, rate), count) == np.linspace(0, frames - 1, count).round().tolist()


@given(st.lists(st.floats(0.001, 100), max_size=30), st.integers(1, 31))
def test_picked_frames_are_distinct_at_any_rate(gaps, count):
    times = tuple(np.cumsum([0, *gaps]))
    count = min(count, len(times))
    picked = pick_frames(Clip(8, 8, times, times[-1] + 1), count)
    assert len(picked) == count and picked == sorted(set(picked) & set(range(len(times))))
