"""The ways to name a GGUF file: by its path, by any of its parts, or by a tag in a folder or on the hub."""

import shutil

import numpy as np
import pytest
from huggingface_hub import constants

from pipeline.core.options import ModelOptions
from pipeline.errors import Refusal
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.models.loading.gguf.names import tagged
from tests.support.gguf_files import gguf_contents, write_gguf
from tests.support.hub import COMMIT, serving

ROWS = [{"text": "a"}]
PARTS = [f"Q8_0/m-Q8_0-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
FILES = ["m-Q4_K_M.gguf", "m.q4_k.gguf", "m-UD-Q4_K_XL.gguf", "m_IQ4_NL.gguf", "m-BF16.gguf", "m-F16.gguf", *PARTS]
FILES += ["m-Q6_K.gguf", "m-Q6_K-imat.gguf", "mmproj-F16.gguf", "m-mmproj-Q8_0.gguf", "mmproj-F32.gguf", "Q2_K.md"]


def opened(name, **options):
    return Checkpoint(ModelOptions(str(name), **options))


def answers(run, name, *overrides):
    return run(ROWS, f"model={name}", "sampling.logprobs=0", *overrides).table["logprobs"].to_pylist()


@pytest.fixture
def repository(save, tmp_path):
    save("repository/Q8_0/m-Q8_0.gguf", split_max_tensors=12)
    save("repository/m[1]-Q4_0.gguf", "Q4_0")
    save("repository/mmproj-Q4_0.gguf")
    return tmp_path / "repository"


@pytest.fixture
def hub(repository, tmp_path, monkeypatch):
    with serving(repository, tmp_path / "cache", monkeypatch) as hub:
        yield hub


@pytest.mark.parametrize(
    ("tag", "found"),
    [
        ("q4_k_m", ["m-Q4_K_M.gguf"]),
        ("Q4_K", ["m.q4_k.gguf"]),
        ("Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        ("UD-Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        ("IQ4_NL", ["m_IQ4_NL.gguf"]),
        ("F16", ["m-F16.gguf"]),
        ("Q8_0", PARTS),
        (PARTS[1], PARTS),
        ("m-Q6_K", ["m-Q6_K.gguf"]),
        ("m-Q6_K-imat.gguf", ["m-Q6_K-imat.gguf"]),
    ],
)
def test_a_tag_is_a_whole_word(tag, found):
    assert tagged("owner/name", tag, FILES, "model") == found


@pytest.mark.parametrize("tag", ["Q4_NL", "Q4", "F32", "Q2_K", "", ".*"])
def test_a_tag_that_no_file_has_is_answered_with_those_that_work(tag):
    with pytest.raises(Refusal, match="model=owner/name:TAG") as refusal:
        tagged("owner/name", tag, FILES, "model")
    offered = str(refusal.value).rpartition(": ")[2].removesuffix(".").split(", ")
    assert {"Q4_K_M", "Q8_0", "m-Q6_K"} < set(offered)
    assert len({tagged("owner/name", one, FILES, "model")[0] for one in offered}) == 9


def test_a_tag_that_several_files_have():
    with pytest.raises(Refusal, match=r"2 GGUF files .* m-Q6_K-imat, m-Q6_K\."):
        tagged("owner/name", "Q6_K", FILES, "model")


def test_any_part_or_a_tag_names_a_split_file(run, save, repository):
    whole = answers(run, save())
    assert answers(run, repository / PARTS[1]) == whole
    names = [*(repository / part for part in PARTS), f"{repository}:q8_0"]
    assert len({opened(name).fingerprint for name in names}) == 1


def test_parts_that_do_not_belong_together(save, repository, tmp_path):
    first, second, third = (repository / part for part in PARTS)
    with pytest.raises(Refusal, match="part 1 of 1, and by its header it has the index 0 among 3"):
        opened(shutil.copy(first, tmp_path / "renamed.gguf"))
    save("other/m.gguf", split_max_tensors=11)
    shutil.copy(tmp_path / "other/m-00003-of-00003.gguf", third)
    with pytest.raises(Refusal, match="30 tensors, and the parts have 32"):
        opened(first)
    shutil.copy(second, third)
    with pytest.raises(Refusal, match=r"tensors|index 1 among 3"):
        opened(first)
    second.unlink()
    with pytest.raises(Refusal, match=f"{second} is missing"):
        opened(third)


def test_a_file_with_no_ending_or_with_a_colon(save):
    assert opened(save("sha256:00ff")).is_quantised


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("", {}, r"only in GGUF files.*repository:TAG, with one of: Q8_0, Q4_0\."),
        ("absent.gguf", {}, "no such file"),
        (PARTS[0], {"revision": "v1"}, "applies to hub models"),
    ],
)
def test_a_wrong_name_on_disk(repository, name, options, message):
    with pytest.raises(Refusal, match=message):
        opened(repository / name, **options)


@pytest.mark.parametrize(("tag", "files"), [("q4_0", ["m[1]-Q4_0.gguf"]), ("Q8_0", PARTS)])
def test_only_the_tagged_files_are_downloaded_and_then_work_offline(run, hub, repository, monkeypatch, tag, files):
    run(ROWS, f"model=owner/name:{tag}", "dry_run=true")
    assert hub.downloads == []
    assert answers(run, f"owner/name:{tag}") == answers(run, repository / files[0])
    fingerprint = opened(f"owner/name:{tag}").fingerprint
    assert sorted(hub.downloads) == files

    hub.withhold("owner/name", 401)
    assert opened(f"owner/name:{tag}").fingerprint == fingerprint
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.paths.clear()
    assert opened(f"owner/name:{tag}").fingerprint == fingerprint == opened(repository / files[0]).fingerprint
    assert opened(f"owner/name:{tag}", revision=COMMIT).fingerprint == fingerprint
    assert hub.paths == []
    with pytest.raises(Refusal, match="did not answer"):
        opened("owner/name:F16")


def test_a_config_that_needs_a_small_tensor_downloads_no_weights(hub, original, repository):
    metadata, arrays = gguf_contents(original)
    path = write_gguf(repository / "m-F32.gguf", metadata, arrays | {"rope_freqs.weight": np.arange(1, 17, dtype="f4")})
    assert opened("owner/name:F32").config.rope_parameters == opened(path).config.rope_parameters
    assert hub.downloads == []


def test_a_mirror_that_sends_only_whole_files(hub, repository):
    hub.sends_ranges = False
    assert opened("owner/name:Q8_0").fingerprint == opened(repository / PARTS[0]).fingerprint


def test_a_revision(hub, save):
    first = opened("owner/name:Q4_0").fingerprint
    hub.commit = "b" * 40
    second = opened(save("repository/m[1]-Q4_0.gguf", "Q4_1")).fingerprint
    assert opened("owner/name:Q4_0", revision="v2").fingerprint == second != first
    assert any(path.endswith("/revision/v2") for path in hub.paths)
    assert opened("owner/name:Q4_0", revision=COMMIT).fingerprint == first
    hub.withhold("v9", 404, "RevisionNotFound")
    with pytest.raises(Refusal, match="no revision 'v9'"):
        opened("owner/name:Q4_0", revision="v9")


@pytest.mark.parametrize("withheld", ["owner/name", ".gguf"])
def test_a_gated_repository(hub, withheld):
    hub.withhold(withheld, 403, "GatedRepo")
    with pytest.raises(Refusal, match=r"owner/name.*403.*HF_TOKEN"):
        opened("owner/name:Q8_0")


def test_a_wrong_name_on_the_hub(hub, original, repository):
    with pytest.raises(Refusal, match=r"only in GGUF files.*model=owner/name:TAG, with one of: Q8_0, Q4_0\."):
        opened("owner/name")
    hub.commit = "b" * 40
    shutil.copy(original / "config.json", repository)  # as many such repositories have
    with pytest.raises(Refusal, match="only in GGUF files"):
        opened("owner/name")
    (repository / PARTS[2]).unlink()
    with pytest.raises(Refusal, match=f"lacks {PARTS[2]}"):
        opened("owner/name:Q8_0")
    hub.folder = original
    with pytest.raises(Refusal, match=r"no GGUF file.*Give model=owner/name\."):
        opened("owner/name:Q8_0")


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("hf.co/owner/repo:Q4_K_M", "owner/repo:Q4_K_M"),
        ("https://huggingface.co/owner/repo/blob/main/big/model-Q8_0.gguf", "owner/repo:big/model-Q8_0.gguf"),
        ("https://example.invalid/model.gguf", "OWNER/REPO:TAG"),
    ],
)
def test_an_address_is_refused_with_the_name_to_give(name, advice):
    with pytest.raises(Refusal, match=f"ive model={advice}"):
        Checkpoint(ModelOptions(name))
