"""Pictures through a model's own processor and encoder, and the trials that refuse a model that does more."""

import re
import shutil
from functools import cache

import pytest
import transformers

from pipeline.core.options import ModelOptions
from pipeline.errors import Refusal
from pipeline.models.families import MEDIA_FAMILIES
from pipeline.models.families.general import AnyImageText
from pipeline.models.loading.checkpoint import Checkpoint
from tests.support.any_type import IMAGE_TEXT_TYPES, DoesNotBuild
from tests.support.hardware import only
from tests.support.image_text import TALL, WIDE, picture_error, save_image_text
from tests.support.media import encoded
from tests.support.media_rows import Clip, row_of
from tests.support.multimodal import TEXT
from tests.support.sampled import sampled

BOUND = 1e-3
ROW = [{"image": encoded(WIDE), "text": "?"}]
MATCHING = """
aria aya_vision deepseek_ocr2 deepseek_vl exaone4_5 glm46v glm4v glm4v_moe glm_ocr glmga got_ocr2 hyperclovax_vision_v2
internvl lighton_ocr llava llava_next llava_next_video llava_onevision minicpmv4_6 paddleocr_vl qianfan_ocr qwen2_5_vl
qwen2_vl qwen3_5 qwen3_5_moe qwen3_vl video_llama_3 video_llava vipllava
""".split()  # noqa: SIM905
LARGE_PICTURES = ["aria", "deepseek_ocr2", "got_ocr2", "internvl", "llava_next_video", "qianfan_ocr"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda model_type: save_image_text(model_type, tmp_path_factory.mktemp(model_type)))


@pytest.mark.parametrize("model_type", ["qwen2_vl", "glm_ocr"], ids=["our decoder", "transformers' decoder"])
def test_pictures_match_transformers(saved, model_type):
    assert picture_error(saved(model_type)) < BOUND


@pytest.mark.slow
@pytest.mark.parametrize("model_type", sampled(IMAGE_TEXT_TYPES, every=2, costly=LARGE_PICTURES))
def test_a_picture_matches_transformers_or_gets_a_reason(run, saved, model_type):
    if model_type in MATCHING:
        assert picture_error(saved(model_type)) < BOUND
        return
    try:
        (error,) = run(ROW, f"model={saved(model_type)}").table["error"].to_pylist()
    except DoesNotBuild as fault:
        pytest.skip(str(fault))
    except Refusal as refusal:
        error = str(refusal)
    if error is None:  # with torchvision, more types build
        assert picture_error(saved(model_type)) < BOUND
    else:
        assert re.search("cannot be run|an encoder and a decoder|plain batches|the model's encoder", error)


@pytest.mark.slow
@only("mlx", "torch", "metal", "cuda")
@pytest.mark.parametrize("model_type", ["qwen2_vl", "glm_ocr"])
def test_pictures_match_transformers_on_each_backend(saved, hardware, model_type):
    assert picture_error(saved(model_type), *hardware.overrides()) < BOUND


@pytest.mark.slow
@pytest.mark.parametrize(("text_type", "settings"), [("granite", {"embedding_multiplier": 3.0}), ("gemma2", {})])
def test_a_picture_is_scaled_only_where_the_decoder_scales_it(tmp_path, text_type, settings):
    text_config = transformers.AutoConfig.for_model(text_type, **TEXT, head_dim=16, **settings)
    text_config.final_logit_softcapping = None
    path = save_image_text("llava", tmp_path, text_config)
    assert not Checkpoint(ModelOptions(str(path))).architecture.is_fallback
    assert picture_error(path) < BOUND


@pytest.mark.slow
def test_the_bound_catches_positions_on_one_axis(saved, monkeypatch):
    monkeypatch.setattr(AnyImageText, "mrope_positions", lambda *_: None)
    assert picture_error(saved("qwen2_vl")) > 10 * BOUND


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "reason"),
    [("gemma3", "an attention mask that is not causal"), ("qwen3_vl", "takes visual_pos_masks as well as embeddings")],
)
def test_a_model_whose_pictures_do_more_is_refused(run, multimodal, monkeypatch, tmp_path, model_type, reason):
    monkeypatch.delitem(MEDIA_FAMILIES, model_type)
    path = multimodal(model_type)
    if model_type == "gemma3":
        path = shutil.copytree(path, tmp_path / "model")
        (path / "processor_config.json").write_text('{"image_seq_length": 16}')
    with pytest.raises(Refusal, match=reason):
        run(ROW, f"model={path}")
    text, picture = run([row_of(["?"]), row_of([WIDE, "?"])], f"model={path}").table["error"].to_pylist()
    assert text is None
    assert reason in picture


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("mllama", "reads pictures by cross-attention"),
        ("idefics2", "changes more of a prompt than the picture's own place"),
        ("ernie4_5_vl_moe", "takes moe_mm_token_type_ids as well as embeddings"),
        ("git", "no token of its prompt marks where a picture goes"),
    ],
)
def test_other_refusals_give_their_reason(run, saved, model_type, reason):
    with pytest.raises(Refusal, match=reason):
        run(ROW, f"model={saved(model_type)}")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda merged, tokens, mask: merged + tokens * mask, "are made from those of tokens"),
        (lambda merged, tokens, mask: merged.where(~mask.roll(1, 1), 1.0), "other tokens than its placeholders"),
        (lambda merged, tokens, mask: merged * 2, "changes its embeddings on their way to the decoder"),
    ],
)
def test_the_trial_notices_embeddings_that_are_not_simply_replaced(run, saved, monkeypatch, change, reason):
    path, forward = saved("qwen2_vl"), transformers.Qwen2VLModel.forward

    def changed(model, input_ids, **arguments):
        tokens, mask = model.get_input_embeddings()(input_ids), input_ids[..., None] == model.config.image_token_id

        def edit(_, positional, named):
            return positional, named | {"inputs_embeds": change(named["inputs_embeds"], tokens, mask)}

        with model.language_model.register_forward_pre_hook(edit, with_kwargs=True):
            return forward(model, input_ids, **arguments)

    monkeypatch.setattr(transformers.Qwen2VLModel, "forward", changed)
    with pytest.raises(Refusal, match=reason):
        run(ROW, f"model={path}")


@pytest.mark.slow
def test_a_model_that_lays_two_pictures_out_otherwise_takes_one_to_a_row(run, saved):
    rows = run([row_of([WIDE, "?"]), row_of([WIDE, TALL])], f"model={saved('minicpmv4_6')}").table["error"]
    assert rows.to_pylist() == [None, "tokenize: it has 2 pictures, and this model can be run with only one to a row"]


def test_a_clip_is_refused_and_a_bad_picture_fails_only_its_row(run, saved):
    model = f"model={saved('qwen2_vl')}"
    with pytest.raises(Refusal, match=r"'video' is video, and Prefold gives .* only image"):
        run([{"video": Clip(2).data, "text": "?"}], model)
    thin, good = run([{"image": encoded(WIDE.resize((900, 2))), "text": "?"}, *ROW], model).table["error"].to_pylist()
    assert "processor fails on it (absolute aspect ratio" in thin
    assert good is None
