import pytest

from pipeline.core.options import PromptOptions
from pipeline.errors import RowError
from pipeline.prompts.builder import PromptBuilder

ROW = {"n": 10**12, "m": 10**5, "long": "x\n" * 10**5}
DOUBLING = "{% set s = namespace(x=2, t='x') %}{% for i in range(m) %}{% set STEP %}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "limit"),
    [
        *(
            (f"{{{{ {expression} }}}}", "16,777,216 characters")
            for expression in [
                *["'x' * n", "n * [1]", "[long] * m", "'x' | center(n)", "'x'.ljust(n)", "long | indent(width=m)"],
                *["'%*d' % (n, 1)", "'%s %.*f' | format(1, n, 1)", "('%' ~ n ~ 'd') % 1", "'{:{}}'.format(1, n)"],
                *["long | replace('x', long)", "long.replace('x', long)", "long.join(long)", "long | join(long)"],
                "[1] | tojson(n)",
            ]
        ),
        ("{% for i in range(m) %}" + "x" * 1000 + "{% endfor %}", "16,777,216 characters"),
        ("{% set x %}{% for i in range(m) %}{{ long | upper }}{% endfor %}{% endset %}", "16,777,216 characters"),
        (DOUBLING.replace("STEP", "s.t = s.t ~ s.t"), "16,777,216 characters"),
        (DOUBLING.replace("STEP", "s.t = s.t + s.t"), "16,777,216 characters"),
        (DOUBLING.replace("STEP", "s.x = s.x * s.x"), "16,384 bits"),
        ("{{ 9 ** n }}", "16,384 bits"),
        ("{{ 1.5 | round(n, 'ceil') }}", "16,384 bits"),
        ("{{ range(n) | list }}", "100000"),
        ("{{ [1] | slice(n) | list }}", "250,000 loop turns"),
        ("{{ [1] | batch(n, 0) | list }}", "250,000 loop turns"),
        ("{% for i in range(m) %}{% for j in range(m) %}{% endfor %}{% endfor %}", "250,000 loop turns"),
        ("{% macro f(k) %}{{ f(k - 1) if k }}{% endmacro %}{{ f(n) }}", "recurses past"),
    ],
)
def test_a_cell_cannot_make_a_template_run_away(checkpoint, template, limit):
    builder = PromptBuilder(PromptOptions(template=template), checkpoint, list(ROW))
    with pytest.raises(RowError, match=limit):
        builder.build(ROW)


def test_a_batch_size_that_is_text_is_a_row_error(checkpoint):
    builder = PromptBuilder(PromptOptions(template="{{ [1, 2, 3] | batch(n) | list }}"), checkpoint, ["n"])
    with pytest.raises(RowError, match="not supported"):
        builder.build({"n": "2"})


def test_each_row_has_the_whole_allowance(checkpoint):
    options = PromptOptions(template="{% for i in range(m) %}{% endfor %}x", chat=False)
    builder = PromptBuilder(options, checkpoint, ["m"])
    assert [len(builder.build(ROW).ids) for _ in range(3)] == [1, 1, 1]


@pytest.mark.parametrize("depth", [70, 900, 100_000])
def test_deeply_nested_messages(checkpoint, depth):
    nested = []
    for _ in range(depth):
        nested = [nested]
    as_json = '[{"role": "user", "content": "Hi", "x": ' + "[" * depth + "]" * depth + "}]"
    for cell in ([{"role": "user", "content": "Hi", "x": nested}], as_json):
        with pytest.raises(RowError, match="limit of 64 levels"):
            PromptBuilder(PromptOptions(), checkpoint, ["messages"]).build({"messages": cell})
