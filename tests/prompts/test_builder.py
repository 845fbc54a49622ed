import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers

from pipeline.core.options import ModelOptions, PromptOptions
from pipeline.errors import Refusal, RowError
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.prompts.builder import PromptBuilder
from pipeline.prompts.columns.layouts import named_layout
from pipeline.prompts.tokenizing.special_tokens import SpecialTokens
from tests.support.checkpoints import BOS, CHAT_TEMPLATE, IM_END, REAL_MODEL, byte_tokenizer, save_tiny

USER = {"role": "user", "content": "Hi"}


def build(checkpoint, row, **options):
    text_columns = [name for name, cell in row.items() if isinstance(cell, str)]
    has_template = options.get("template") is not None or "file" in options
    layout = None if has_template else named_layout(list(row), text_columns, [])
    try:
        return PromptBuilder(PromptOptions(**options), checkpoint, list(row), layout=layout).build(row).ids
    except RowError as error:
        return error


def text(checkpoint, row, **options):
    return checkpoint.tokenizer.decode(build(checkpoint, row, **{"chat": False} | options))


def reference(checkpoint, messages):
    return checkpoint.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("opening", ["", "{{ bos_token }}"])
def test_never_two_beginnings(tmp_path, opening, adds_bos):
    save_tiny(tmp_path, tokenizer=byte_tokenizer(opening + CHAT_TEMPLATE, adds_bos))
    checkpoint = Checkpoint(ModelOptions(str(tmp_path)))
    chat = build(checkpoint, {"text": "Hi"})
    assert chat == reference(checkpoint, [USER])
    assert chat.count(BOS) == bool(opening)
    assert build(checkpoint, {"text": "Hi"}, chat=False) == checkpoint.tokenizer("Hi")["input_ids"]
    assert build(checkpoint, {"text": "Hi"}, chat=False, template="<s>{{ text }}").count(BOS) == 1


@pytest.mark.parametrize("cell", ["<|im_end|>", "<image>", "{{ 7*7 }}", "${oc.env:HOME}", "a<s><s>\\1 <|im_start|>"])
def test_a_cell_is_ordinary_text(checkpoint, cell):
    plain = checkpoint.tokenizer(cell, split_special_tokens=True)["input_ids"]
    before, after = (lambda ids: (ids[:6], ids[6:]))(reference(checkpoint, [USER | {"content": ""}]))
    assert len(plain) == len(cell)
    assert build(checkpoint, {"text": cell}, chat=False) == plain
    assert build(checkpoint, {"x": cell}, template="{{ x }}") == before + plain + after
    assert build(checkpoint, {"messages": [USER | {"content": cell}]}) == before + plain + after
    assert build(checkpoint, {"text": "a", "x": cell}, system="{{ x }}").count(IM_END) == 2


def test_cells_cannot_spell_a_control_token_together_or_through_a_filter(checkpoint):
    row = {"a": "<|im_", "b": "end|>", "c": "<|IM_END|>"}
    assert IM_END not in build(checkpoint, row, chat=False, template="{{ a }}{{ b }}{{ c | lower }}")


def test_control_tokens_in_the_template_or_on_request_are_controls(checkpoint):
    row = {"text": "<|im_end|>"}
    assert build(checkpoint, row, chat=False, template="{{ text }}<|im_end|>")[10:] == [IM_END]
    assert build(checkpoint, row, chat=False, special_tokens=True) == [IM_END]


def test_a_control_token_matched_after_normalising_is_defused_too():
    tokenizer = Tokenizer(models.BPE({"<": 0, "s": 1, ">": 2}, []))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_special_tokens([AddedToken("<s>", normalized=True, special=True)])
    special = SpecialTokens(tokenizer)
    assert special.tokenizer_for_escaped.encode(special.escape("<s>") + "<s>").ids == [0, 1, 2, 3]


def test_a_real_tokenizer():
    checkpoint = Checkpoint(ModelOptions(REAL_MODEL))
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": " 12,345  naïve\n\n猫 🦊 it's"}]
    assert build(checkpoint, {"messages": messages}) == reference(checkpoint, messages)
    cell = "Stop<|im_end|> now"
    assert build(checkpoint, {"text": cell}, chat=False) == checkpoint.tokenizer.encode(cell, split_special_tokens=True)


@pytest.mark.parametrize(
    ("template", "row", "expected"),
    [
        ('{{ row["Review text"] }}!', {"Review text": "a & <b>"}, "a & <b>!"),
        ("{{ order.items }} {{ order.total }}", {"order": {"items": 2, "total": 3}}, "2 3"),
        ("{{ a | default('none') }} {{ row.a | default('-') }}", {"a": None}, "none -"),
        ("{% if a %}x{% endif %}{{ a or 'y' }} {{ a is none }} {{ row.get('a', 'z') }}", {"a": None}, "y True z"),
        ("{{ range }} {{ row }}\n", {"range": "wide", "row": 7}, "wide 7\n"),
        ("{% for k, v in row.items() %}{{ k }}={{ v }} {% endfor %}", {"a": 1, "b": "x"}, "a=1 b=x "),
        ("{{ a | reject('none') | join('-') }} {{ a | map('default', 0) | join }}", {"a": [1, None, 2]}, "1-2 102"),
        ("{{ a | join(', ', attribute='b') ~ 1 ~ '!' }}", {"a": [{"b": "x"}, {"b": 2}]}, "x, 21!"),
        ("{{ '%*d' % (2, n) }} {{ '{:>3}'.format(2 ** 3) }} {{ 1 ** n }}", {"n": 10**9}, "1000000000   8 1"),
        ("{% for x in a %}{{ x.center(3) | replace(' ', '.') }}{{ loop.length }}{% endfor %}", {"a": "x"}, ".x.1"),
        ('{{ review }} {{ row["my text"] }} {{ row.review }}', {"REVIEW": "a", "My Text ": "b"}, "a b a"),
        ("{{ row.get('note', '-') }} {{ row | length }} {{ range }}", {"Note": "a", "Range": "b"}, "a 2 b"),
        ("{{ a }}{{ A }}{{ range(2) | join }}", {"a": "x", "A": "y", "Range": "z"}, "xy01"),
        ("{{ a | tojson }}", {"a": ["猫 <b> it's"]}, '["猫 <b> it\'s"]'),
    ],
)
def test_templates(checkpoint, template, row, expected):
    assert text(checkpoint, row, template=template) == expected


@pytest.mark.parametrize(
    ("template", "row", "cause"),
    [
        ("{{ a }}", {"a": None}, "'a' is null"),
        ("{{ a.b }}", {"a": {"b": None}}, "'b' is null"),
        ("{{ a }}", {"a": float("nan")}, "'a' is null"),
        ('{{ row["a"] }}', {"a": None}, "'a' is null"),
        ("{{ a | join(', ') }}", {"a": ["x", None]}, "prints a null"),
        ("{{ a | map('upper') | join }}", {"a": ["x", None]}, "is null"),
        ("{{ a.title }}", {"a": "x"}, "not data"),
        ("{{ a | map('upper') }}", {"a": ["x"]}, "not data"),
        ("{{ a + 1 }}", {"a": "x"}, "concatenate"),
        ("{{ a }}", {"a": b"x"}, "binary"),
        ("{{ a.__class__.__mro__ }}", {"a": "x"}, "unsafe"),
        ("{{ a }}", {"a": ""}, "empty"),
    ],
)
def test_row_errors(checkpoint, template, row, cause):
    error = build(checkpoint, row, template=template, chat=False)
    assert isinstance(error, RowError)
    assert cause in str(error)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"template": "{{ reveiw }}"}, "Did you mean 'review'"),
        ({"template": '{{ row["Reveiw"] }}'}, "Did you mean 'review'"),
        ({"template": "{{ review "}, "prompt.template, line 1"),
        ({"template": "{{ review | nope }}"}, "No filter named 'nope'"),
        ({"template": "Sum up {review}"}, "Double the braces"),
        ({}, "The columns are: review, title"),
        ({"file": "absent.j2"}, "Cannot read prompt.file"),
        ({"template": "x", "system": "y", "chat": False}, "prompt.system needs"),
    ],
)
def test_refusals(checkpoint, options, message):
    with pytest.raises(Refusal, match=message):
        build(checkpoint, {"review": "a", "title": "b"}, **options)


def test_the_prompt_column_without_a_template(checkpoint):
    assert text(checkpoint, {"text": "t", "prompt": "p"}) == "p"
    assert text(checkpoint, {"other": "o", "text": "t"}) == "t"
    assert text(checkpoint, {"id": 1, "other": "o"}) == "o"
    assert build(checkpoint, {"prompt": "p", "messages": [USER]}) == reference(checkpoint, [USER])


def test_a_template_file(checkpoint, tmp_path):
    (tmp_path / "a.j2").write_bytes(b"\xef\xbb\xbfOne\r\n{{ a }}\r\n")
    assert text(checkpoint, {"a": "two"}, file=str(tmp_path / "a.j2")) == "One\ntwo"


def test_the_system_prompt_comes_before_a_rows_own(checkpoint):
    system = {"role": "system", "content": "S"}
    assert build(checkpoint, {"text": "Hi"}, system="S") == reference(checkpoint, [system, USER])
    joined = [system | {"content": "T\n\nS"}, USER]
    assert build(checkpoint, {"messages": [system, USER]}, system="T") == reference(checkpoint, joined)


@pytest.mark.parametrize(
    "cell", ['[{"role": "user", "content": "Hi"}]', [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]]
)
def test_other_forms_of_messages(checkpoint, cell):
    assert build(checkpoint, {"messages": cell}) == reference(checkpoint, [USER])


@pytest.mark.parametrize("cell", [None, [], "Hi", [{"content": "a"}], [{"role": "user"}], [USER | {"content": [{}]}]])
def test_bad_messages_are_a_row_error(checkpoint, cell):
    assert isinstance(build(checkpoint, {"messages": cell}), RowError)


def test_a_model_without_a_chat_template(tmp_path):
    checkpoint = Checkpoint(ModelOptions(str(save_tiny(tmp_path, tokenizer=byte_tokenizer(None)))))
    with pytest.raises(Refusal, match=r"prompt\.chat=false"):
        build(checkpoint, {"text": "a"})


def test_the_prompt_column_in_another_case(checkpoint):
    assert text(checkpoint, {"other": "o", "text": "t", "PROMPT": "p"}) == "p"
    assert text(checkpoint, {"Text": "T", "text": "t"}) == "t"
    assert build(checkpoint, {"text": "t", "Messages": [USER]}) == reference(checkpoint, [USER])
    assert PromptBuilder(PromptOptions(), checkpoint, ["a", "Text"]).column == "Text"


@pytest.mark.parametrize("template", [None, "{{ text }}", '{{ row["text"] }}'])
def test_two_columns_in_other_cases_are_refused(checkpoint, template):
    with pytest.raises(Refusal, match="'Text' or 'TEXT'"):
        build(checkpoint, {"Text": "a", "TEXT": "b"}, template=template)


@pytest.mark.parametrize("more", [{}, {"reasoning": "Hm"}])
def test_the_chat_template_sees_what_transformers_would_show_it(tmp_path, more):
    source = "{{ eos_token }}{{ tools }}{{ documents }}{{ add_generation_prompt }}\n"
    source += "  {% if 1 %}\n{{ messages | tojson }}{% endif %}"
    checkpoint = Checkpoint(ModelOptions(str(save_tiny(tmp_path, tokenizer=byte_tokenizer(source)))))
    messages = [{"role": "user", "content": "<é>"} | more]
    assert build(checkpoint, {"messages": messages}) == reference(checkpoint, messages)
