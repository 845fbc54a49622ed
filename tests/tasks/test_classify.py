import pytest
import torch
from transformers import AutoTokenizer

from pipeline.core.options import ModelOptions, PromptOptions
from pipeline.errors import Refusal
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.prompts.chat.formatter import Chat
from pipeline.prompts.tokenizing.choice_encoder import ChoiceEncoder
from pipeline.tasks.choices import read_choices
from tests.support.checkpoints import IM_END, REAL_MODEL, reference_logprobs, reference_model

ROWS = [{"text": f"Ticket {index * 37}"} for index in range(12)]
CHOICES = ["card", "card_arrival", "bug", "bus", "Other", "0", "%"]
CLASSIFY = "dag=classify", f"classify.choices=[{','.join(CHOICES)}]"


def test_the_greedy_walk_takes_the_likeliest_token_at_each_branch(run, tiny):
    tokenizer, model = AutoTokenizer.from_pretrained(tiny), reference_model(tiny)
    table = run(ROWS, *CLASSIFY, "classify.method=greedy", "prompt.chat=false").table
    assert "choice_logprobs" not in table.schema.names
    for row in table.to_pylist():
        left, taken = {choice: [*tokenizer.encode(choice), IM_END] for choice in CHOICES}, []
        while len(left) > 1:
            logprobs = reference_logprobs(model, tokenizer.encode(row["text"]) + taken, [0])[0]
            taken.append(max((tokens[len(taken)] for tokens in left.values()), key=logprobs.__getitem__))
            left = {choice: tokens for choice, tokens in left.items() if tokens[: len(taken)] == taken}
        assert [row["choice"]] == list(left)
    assert len(set(table["choice"].to_pylist())) > 1


def test_the_probability_is_the_chosen_labels_share(run):
    table = run(ROWS, *CLASSIFY).table
    shares = torch.tensor(table["choice_logprobs"].to_pylist()).softmax(1).amax(1)
    assert table["choice_probability"].to_pylist() == pytest.approx(shares.tolist(), abs=1e-5)


def test_the_probability_is_left_out_if_the_input_has_its_name(run, caplog):
    rows = [{"text": "a", "choice_probability": "mine"}]
    assert run(rows, *CLASSIFY).table["choice_probability"].to_pylist() == ["mine"]
    assert "the model's is left out" in caplog.text


@pytest.mark.parametrize("method", ["exact", "best", "greedy"])
def test_without_the_end_of_turn_a_choice_beats_those_that_it_starts(run, caplog, method):
    settings = "classify.choices=[card_arrival,card]", "classify.end_of_turn=false", f"classify.method={method}"
    assert run(ROWS[:2], "dag=classify", *settings).table["choice"].to_pylist() == ["card"] * 2
    assert "the longer can never win" in caplog.text


def test_the_prompt_shows_the_choices_only_when_asked(run):
    shown = run(ROWS[:1], *CLASSIFY, "prompt.template={{ choices }}; {{ choices | join('/') }}").table
    typed = run(ROWS[:1], *CLASSIFY, f"prompt.template={', '.join(CHOICES)}; {'/'.join(CHOICES)}").table
    assert shown["choice_logprobs"] == typed["choice_logprobs"]
    assert run(ROWS[:1], CLASSIFY[1], "prompt.template={{ choices[0] }}").table["num_input_tokens"][0].as_py() == 23


def test_a_prompt_leaves_room_for_the_longest_choice(run):
    rows = [{"text": "a" * 1000}, {"text": "a"}]
    table = run(rows, *CLASSIFY).table
    assert "the longest choice" in table["error"][0].as_py()
    assert table["choice"].is_null().to_pylist() == [True, False]
    assert run(rows, *CLASSIFY, "prompt.overflow=truncate").metrics["rows_failed"] == 0


def test_replies_are_the_tokens_that_the_chat_template_gives():
    checkpoint = Checkpoint(ModelOptions(REAL_MODEL))
    chat, texts = [{"role": "user", "content": "Hello"}], ("card_arrival", "Rückgabe 猫", "1.10")
    prompt = checkpoint.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    *replies, spelled = (
        ChoiceEncoder(checkpoint, Chat(PromptOptions(), checkpoint)).encode(prompt, (*texts, "<|im_end|>")).tokens
    )
    for text, tokens in zip(texts, replies, strict=True):
        whole = checkpoint.tokenizer.apply_chat_template([*chat, {"role": "assistant", "content": text}])["input_ids"]
        assert list(tokens) == whole[len(prompt) : -1]
    assert spelled.count(spelled[-1]) == 1 < len(spelled)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufefftrue\r\n\r\n 1.10\r\nRückgabe".encode()),
        ("a.json", '["true", 1.10, "Rückgabe"]'.encode("utf-16")),
    ],
)
def test_choices_from_a_file_stay_strings(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_choices(str(tmp_path / name)) == ("true", "1.10", "Rückgabe")


def test_the_content_of_a_file_of_choices_is_part_of_the_job(run, tmp_path):
    settings = "dag=classify", f"classify.choices={tmp_path}/labels.txt", f"output.path={tmp_path}/kept"
    (tmp_path / "labels.txt").write_text("a\nb")
    run(ROWS, *settings)
    (tmp_path / "labels.txt").write_text("b\na")
    with pytest.raises(Refusal, match=r"differs in: classify\.choices"):
        run(ROWS, *settings)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["dag=classify"], "needs labels"),
        (["dag=classify", "classify.choices=[a]"], "from 2 to"),
        (["dag=classify", "classify.choices=[a,b,a]"], "'a' twice"),
        (["dag=classify", "classify.choices=a,b"], r"Write a list as \[a,b\]"),
        (["dag=classify", 'classify.choices=["{{ options[0] }}","{{ options[1] }}"]'], "not templates"),
        (["dag=classify", 'classify.choices=["A: {text}",b]'], "not templates"),
        ([*CLASSIFY, "sampling.temperature=1"], "sampling.temperature is set, and no step"),
        (["classify.choices=[a,b]"], "classify.choices is set, and no step"),
        (["dag=score", "embed.pooling=mean"], "embed.pooling is set, and no step"),
    ],
)
def test_refusals(run, overrides, message):
    with pytest.raises(Refusal, match=message):
        run(ROWS, *overrides)
