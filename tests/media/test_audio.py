import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.core.options import MediaOptions
from pipeline.errors import RowError
from pipeline.media.audio import cut_at_pauses, decode_audio
from pipeline.media.loader import AcceptedMedia, MediaLoader
from pipeline.media.source import Source, sources_in
from tests.support.media import damaged, picture, sound, tone, video, wav

OPTIONS = MediaOptions()
CODECS = [("flac", "flac"), ("mp3", "libmp3lame"), ("ogg", "libopus"), ("ipod", "aac"), ("wav", "pcm_s24le")]


def decoded(data, options=OPTIONS):
    return decode_audio(data, 16_000, options)[0]


def distance(samples, expected):
    """The mean error, apart from the ends, where filters ring. A shift of one sample makes it 0.05."""
    assert (samples.dtype, samples.shape) == (np.float32, expected.shape)
    return np.abs(samples - expected)[800:-800].mean()


@pytest.mark.parametrize("rate", [8_000, 16_000, 44_100, 48_000])
@pytest.mark.parametrize("gains", [[1], [1, 1], [0, 1], [0, 0, 0, 1, 0, 0], [1] * 9])
def test_one_second_is_16000_samples_of_the_channels_mean(rate, gains):
    data = wav([gain * tone(1, rate) for gain in gains], rate)
    assert distance(decoded(data), np.mean(gains) * tone()) < 1e-3


@pytest.mark.parametrize("gains", [[1, -1], [1, -0.8], [0, 0, 1, 0, -1, 0], [1, 1, -1, -1]])
def test_an_inverted_channel_does_not_cancel_the_others(gains):
    channels = [gain * tone(2.5) for gain in gains]
    (in_a_cell,) = sources_in({"array": channels, "sampling_rate": 16_000}, "audio", "/")
    for data in (wav(channels), in_a_cell.data):
        assert distance(decoded(data), np.abs(gains).mean() * tone(2.5)) < 1e-3


def test_an_inverted_channel_in_a_video():
    assert distance(decoded(video([picture()], samples=[tone(), -tone()])), tone()) < 0.02


def test_a_channel_that_is_inverted_for_part_of_a_recording():
    left = tone(9)
    right = np.concatenate([tone(3), -tone(3), tone(3)])
    levels = decoded(wav([left, right])).reshape(-1, 1600).std(axis=1)
    assert np.count_nonzero(levels < 0.9 * left.std()) <= 10  # of 90: at most half a second at each change


def test_unrelated_channels_keep_their_signs():
    left, right = tone(3) + 0.4, tone(3, hertz=300) - 0.4  # an offset is no part of the audio
    assert distance(decoded(wav([left, right])), (left + right) / 2) < 1e-3


def test_only_audio_with_an_inverted_channel_leaves_its_stored_kv_behind():
    loader = MediaLoader(MediaOptions(), "/", AcceptedMedia(("audio",), 16_000, 480_000))
    (plain,), (inverted,) = loader.measure([Source("audio", data=wav([tone(), gain * tone()])) for gain in (1, -1)])
    assert (plain.revision, inverted.revision) == (0, 1)


@pytest.mark.parametrize(("format", "codec"), CODECS)
def test_codecs_keep_the_length_and_the_phase(format, codec):
    assert distance(decoded(sound(tone(1, 48_000), 48_000, format, codec)), tone()) < 0.02


def test_tones_too_high_for_the_rate_are_removed():
    assert distance(decoded(wav(tone(1, 48_000, hertz=12_000), 48_000)), 0 * tone()) < 1e-3


def test_a_video_gives_its_sound():
    assert distance(decoded(video([picture()], samples=tone())), tone()) < 0.02
    with pytest.raises(RowError, match="no audio track"):
        decoded(video([picture()]))


def test_a_recording_may_change_its_rate():
    data = b"".join(sound(tone(1, rate), rate, "adts", "aac") for rate in (48_000, 24_000))
    samples = decoded(data)
    assert len(samples) == pytest.approx(32_000, abs=1500)
    assert np.abs(np.fft.rfft(samples[-12_000:-4_000])).argmax() * 2 == 440


@pytest.mark.parametrize(("format", "codec"), [("flac", "flac"), ("wav", "pcm_s16le"), ("mp3", "libmp3lame")])
def test_what_decodes_of_a_cut_tail_is_used(format, codec):
    data = sound(tone(4), format=format, codec=codec)
    samples = decoded(data[: len(data) * 3 // 4 | 1])
    assert 2 * 16_000 < len(samples) < 3.2 * 16_000
    assert distance(samples, tone(4)[: len(samples)]) < 0.02


def test_short_empty_and_broken_sounds():
    assert len(decoded(wav(tone(0.001, 8_000), 8_000))) == 16
    for data, cause in [
        (wav(tone(0)), "empty"),
        (b"", "empty"),
        (wav(tone(), rate=1), "sampling rate"),
        (sound([0, np.nan, 0], format="wav", codec="pcm_f32le"), "not finite"),
    ]:
        with pytest.raises(RowError, match=cause):
            decode_audio(data, 16_000, MediaOptions(max_seconds=10**6))


def test_the_limit_holds_with_a_header_and_without():
    stated, unstated = sound(tone(3)), sound(tone(3), format="webm", codec="libopus").replace(b"\x44\x89", b"\x44\x90")
    assert len(decoded(stated, MediaOptions(max_seconds=3))) == 48_000
    for data in (stated[: len(stated) // 2], unstated):
        with pytest.raises(RowError, match=r"media\.max_seconds"):
            decoded(data, MediaOptions(max_seconds=2))


@pytest.mark.parametrize(("format", "codec"), CODECS)
def test_damage_gives_finite_samples_or_a_row_error(format, codec, capfd):
    failures = 0
    for data in damaged(sound(tone(2.1), format=format, codec=codec), 40):
        try:
            samples = decoded(data, MediaOptions(max_seconds=10))
            assert np.isfinite(samples).all() and np.array_equal(samples, decoded(data))
        except RowError:
            failures += 1
    assert failures < 40
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("noise", [0, 0.01])
def test_cuts_fall_in_pauses_late_in_each_window(noise):
    samples = tone(65, 1000, hertz=110)
    for start, end in [(5_000, 9_000), (22_000, 22_050), (24_000, 24_400), (50_000, 50_400)]:
        samples[start:end] = noise * np.random.default_rng(0).normal(size=end - start)
    (_, first), (_, second), _ = cut_at_pauses(samples, 30_000)
    assert (first, second) == pytest.approx((24_200, 50_200), abs=100 if noise else 1)


def test_the_last_span_is_not_a_scrap():
    samples = tone(30.1, 1000, hertz=110)
    samples[29_700:] = 0
    assert cut_at_pauses(samples, 30_000)[-1][0] <= 27_100


@given(st.integers(1, 3000), st.integers(1, 700), st.booleans())
def test_spans_cover_the_samples(length, longest, silent):
    spans = cut_at_pauses(np.random.default_rng(length).normal(size=length).astype("f4") * (not silent), longest)
    assert [index for start, end in spans for index in range(start, end)] == list(range(length))
    assert all(0 < end - start <= longest for start, end in spans)
    assert (len(spans) == 1) == (length <= longest)


def test_a_tag_that_is_not_utf_8_spoils_no_sample():
    data = sound(tone())
    assert b"Lavf" in data
    assert distance(decoded(data.replace(b"Lavf", b"caf\xe9")), tone()) < 1e-3


def test_pyav_19_is_not_given_the_argument_that_it_dropped(monkeypatch):
    data, open_18 = wav(tone()), av.open
    monkeypatch.setattr(av, "__version__", "19.1.0")
    monkeypatch.setattr(
        av, "open", lambda file, mode, container_options: open_18(file, mode, container_options=container_options)
    )
    assert distance(decoded(data), tone()) < 1e-3
