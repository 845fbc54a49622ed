"""What a job says when the hub, here a mock on loopback, withholds a model."""

import pytest

from pipeline.errors import Refusal
from tests.support.hub import serving

ROWS = [{"text": "a"}]
ADVICE = r"spelling.*licence.*HF_TOKEN"


@pytest.fixture
def withhold(tiny, tmp_path, monkeypatch):
    with serving(tiny, tmp_path / "hub", monkeypatch) as hub:
        yield hub.withhold


@pytest.mark.parametrize("withheld", ["owner/name", "config.json", "model.safetensors"])
@pytest.mark.parametrize(
    ("status", "code"), [(401, None), (401, "GatedRepo"), (403, "GatedRepo"), (403, None), (404, "RepoNotFound")]
)
def test_a_gated_or_unknown_model(run, withhold, withheld, status, code):
    withhold(withheld, status, code)
    with pytest.raises(Refusal, match=rf"owner/name.*{status}.*{ADVICE}"):
        run(ROWS, "model=owner/name")


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_model_that_is_withheld_after_a_dry_run_has_cached_its_config(run, withhold, status):
    withhold("nothing", status)
    run(ROWS, "model=owner/name", "dry_run=true")
    withhold("owner/name", status, "RepoNotFound" if status == 404 else None)
    with pytest.raises(Refusal, match=ADVICE):
        run(ROWS, "model=owner/name")


@pytest.mark.parametrize("withheld", ["owner/name", "model.safetensors"])
def test_a_gated_draft_model(run, withhold, withheld):
    withhold(withheld, 401)
    with pytest.raises(Refusal, match=rf"speculation\.model.*owner/name.*{ADVICE}"):
        run(ROWS, "speculation=draft", "speculation.model=owner/name")


def test_an_unknown_revision(run, withhold):
    withhold("v9", 404, "RevisionNotFound")
    with pytest.raises(Refusal, match=r"no revision 'v9'.*model\.revision"):
        run(ROWS, "model=owner/name", "model.revision=v9")


def test_a_hub_id_as_an_adapter(run):
    with pytest.raises(Refusal, match=r"no such folder.*hf download"):
        run(ROWS, "model.adapter=owner/name")
