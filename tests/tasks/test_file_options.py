import pytest

from pipeline.errors import Refusal


@pytest.mark.parametrize(
    "option", ["prompt.file", "prompt.chat_template", "prompt.tools", "sampling.json_schema", "classify.choices"]
)
def test_a_file_in_the_home_of_an_unknown_user_is_refused(run, option):
    with pytest.raises(Refusal, match=option):
        run([{"text": "a"}], f"{option}=~no-such-user/a.json")
