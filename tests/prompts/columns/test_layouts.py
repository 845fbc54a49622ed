"""The usual layouts of chat and instruction data give the prompt of the same conversation in `messages`."""

import json

import pytest
from PIL import Image

from pipeline.errors import Refusal

SYSTEM, HI, HELLO, MORE = (
    {"role": role, "content": text}
    for role, text in (("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Sum up:\n\n1 2"))
)
SHARED = [
    {"from": "human", "value": "Hi"},
    {"from": "gpt", "value": "Hello"},
    {"from": "human", "value": MORE["content"]},
]
WHOLE = [HI, HELLO, MORE]


def prompt(run, dataset, *overrides):
    (row,) = run(dataset, "dag=score", *overrides).table.to_pylist()
    return row["error"] or row["prompt_token_ids"]


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"id": "c0", "conversations": SHARED}, WHOLE),
        ({"id": "c0", "Conversation": WHOLE}, WHOLE),
        ({"id": "c0", "turns": WHOLE, "tags": ["a"]}, WHOLE),
        ({"id": "c0", "messages": SHARED}, WHOLE),
        ({"id": "c0", "conversations": json.dumps(SHARED)}, WHOLE),
        ({"conversation": "Hi"}, [HI]),
        ({"system": "Be brief.", "conversations": SHARED}, [SYSTEM, *WHOLE]),
        ({"prompt": [SYSTEM, HI], "completion": [HELLO]}, [SYSTEM, HI]),
        ({"id": "c0", "contents": [{"role": "user", "parts": [{"text": "Hi"}]}]}, [HI]),
        ({"instruction": "Sum up:", "input": "1 2", "output": "3"}, [MORE]),
        ({"instruction": "Hi", "context": "", "response": "Hello"}, [HI]),
        (
            {"system": "Be brief.", "history": [["Hi", "Hello"]], "instruction": "Sum up:", "input": "1 2"},
            [SYSTEM, *WHOLE],
        ),
        ({"instruction": "Sum up:", "input": "1 2", "history": [HI, HELLO]}, WHOLE),
        ({"instruction": "Hi", "input": 17, "context": ["a", "b"]}, [HI | {"content": "Hi\n\n17\n\na\n\nb"}]),
        ({"conversation": "c0", "instruction": "Hi"}, [HI]),
        ({"messages": [HI | {"role": "User"}, HELLO | {"role": "model"}, MORE]}, WHOLE),
        ({"review": "Hi", "scores": [1, 2]}, [HI]),
    ],
)
def test_the_conversation_is_the_prompt(run, row, messages):
    assert prompt(run, [row]) == prompt(run, [{"messages": messages}])


@pytest.mark.parametrize(
    "row",
    [
        {"id": "c0", "chosen": WHOLE, "rejected": WHOLE},
        {"question": "And now?", "history": WHOLE},
        {"name": "sums", "instruction": "Add", "instances": [{"input": "1 2"}]},
        {"id": "c0", "data": ["Hi", "Hello"]},
        {"id": "c0", "question": {"stem": "Hi"}},
    ],
)
def test_a_lone_string_beside_nested_text_is_not_taken_for_the_prompt(run, row):
    with pytest.raises(Refusal, match="Which column is the prompt"):
        run([row])


def test_nested_text_that_an_option_names_does_not_count(run):
    assert run([{"review": "Hi", "stops": ["a"]}], "sampling.stop_column=stops").metrics["rows_failed"] == 0


def test_a_speaker_that_is_not_known_is_a_row_error(run):
    assert "from 'Ann'" in prompt(run, [{"id": "c0", "conversations": [{"from": "Ann", "value": "Hi"}]}])


def test_a_string_that_only_has_a_conversations_name_is_a_row_error(run):
    assert "'chat' is not a list of messages" in prompt(run, [{"chat": "support", "question": "Where?"}])


def test_a_role_that_the_template_would_drop(run, templated):
    model = f"model={templated('qwen3').name}"
    developer, system, critic = (
        [{"messages": [SYSTEM | {"role": role}, HI]}] for role in ("developer", "system", "critic")
    )
    assert prompt(run, developer, model) == prompt(run, system, model)
    assert "no place for a message with the role 'critic'" in prompt(run, critic, model)


def test_a_note_says_when_a_text_column_wins_and_when_the_answer_is_in_the_prompt(run, caplog):
    run([{"instruction": "Hi", "output": "Hello", "text": "Hi. Hello"}])
    assert "The prompt is made from 'text', and not from 'instruction'" in caplog.text
    run([{"id": "c0", "conversations": SHARED[:2]}] * 2)
    assert caplog.text.count("ends with the assistant's turn") == 1


def test_a_long_conversation_is_truncated(run):
    row = {"id": "c0", "conversations": [{"from": "human", "value": "a" * 2000}]}
    assert len(prompt(run, [row], "prompt.overflow=truncate")) == 1023


def test_llavas_placeholder_places_the_picture(run, multimodal, tmp_path):
    Image.new("RGB", (8, 8), "red").save(tmp_path / "a.png")
    llava = {"id": "c0", "image": "a.png", "conversations": [{"from": "human", "value": "What?\n<image>"}]}
    parts = {"image": "a.png", "messages": [{"role": "user", "content": [{"text": "What?"}, {"type": "image"}]}]}
    model = f"model={multimodal('idefics3')}"
    assert prompt(run, [llava], model) == prompt(run, [parts], model)
