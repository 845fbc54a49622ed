"""Each causal and image-text type in transformers matches it on text, or is refused for a reason listed here."""

import pytest
import torch

from tests.support.any_type import IMAGE_TEXT_TYPES, TEXT_TYPES, save_any
from tests.support.sampled import sampled
from tests.support.survey import FIRST, survey

pytestmark = pytest.mark.slow

NOT_CAUSAL = ["cpmant", "xlm", "xlnet"]
ENCODER_DECODERS = ["florence2", "pix2struct", "pp_formulanet", "t5gemma2", "udop", "vision-encoder-decoder"]
REFUSED = dict.fromkeys(NOT_CAUSAL, "not a causal decoder") | dict.fromkeys(
    ENCODER_DECODERS, "an encoder and a decoder"
)
REFUSED |= dict.fromkeys(["pi0", "pi05"], "does not give the sizes of a text decoder")  # they drive robots
REFUSED |= {"idefics": "pixel_values", "xlm": "an encoder of a type that is not built in"}
REFUSED |= dict.fromkeys(["diffusion_gemma", "prophetnet"], "one prediction for each token")
# transformers cannot make these from their defaults, or needs a package that we do not install.
UNBUILT = ["evolla", "gemma4_assistant", "gemma4_unified_assistant", "musicgen", "musicgen_melody", "shieldgemma2"]
UNBUILT += ["fast_vlm", "gemma3n", "perception_lm"]
# Any type that is not listed must run on our pages.
PLAIN = """
axk2 bailing_hybrid bamba bart big_bird bigbird_pegasus blenderbot blenderbot-small blip bloom blt camembert
data2vec-text deepseek_v32 deepseek_v4 doge dots3_note dots3_note_text falcon_h1 falcon_mamba git glm5_next glm_moe_dsa
gpt_neo gpt_neox_japanese hy_v4 hy_v4_vl inkling2 inkling2_loop inkling2_loop_text inkling2_text inkling_mm_model
inkling_text jamba kimi_linear kolibri1_1 kosmos-2 kosmos-2.5 lara_mini lfm3 lfm3_vl mamba mamba2 marian mbart
megatron-bert minimax mistral_large4 mpt mvp nemotron_h nemotron_h_omni olmo_hybrid openai-gpt pegasus plbart qwen4
qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text qwen4_text recurrent_gemma reformer rembert roberta
roberta-prelayernorm roformer rwkv trocr xglm xlm-roberta xlm-roberta-xl xlstm xmod zamba zamba2 zaya
""".split()  # noqa: SIM905


@pytest.mark.parametrize("model_type", sampled(TEXT_TYPES + IMAGE_TEXT_TYPES, every=3))
def test_a_type_matches_transformers_or_is_refused(model_type, tmp_path):
    outcome = survey(model_type, tmp_path)
    if outcome.route == "unbuilt" and model_type in UNBUILT:
        pytest.skip(outcome.reason)
    if model_type in REFUSED:
        assert outcome.route == "refused"
        assert REFUSED[model_type] in outcome.reason
    else:
        assert outcome.route in (["plain"] if model_type in PLAIN else ["built_in", "general"]), outcome.reason
        assert outcome.error < 1e-3
        assert outcome.route == "plain" or outcome.computed < 0.7
    assert outcome.forecast == outcome.route


@pytest.mark.parametrize("model_type", NOT_CAUSAL)
@torch.inference_mode()
def test_a_type_that_is_refused_as_not_causal_is_not(model_type, tmp_path):
    model = save_any(model_type, tmp_path)
    logits = []
    for last in (1, 2):
        torch.manual_seed(0)
        logits.append(model(input_ids=torch.tensor([[*FIRST[:7], last]]), use_cache=False).logits[0, 0])
    assert (logits[0] - logits[1]).abs().max() > 1e-3
