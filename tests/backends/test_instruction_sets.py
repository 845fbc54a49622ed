"""The choice between an instruction set and its extension."""

from types import SimpleNamespace

import prefold_native
import pytest

from pipeline.backends.cpu.instruction_sets import choose_instruction_set
from pipeline.errors import Refusal
from tests.support.engines import bits, branching_prompts, generate, open_engine


def pretend(monkeypatch, available, extensions):
    monkeypatch.setattr(prefold_native, "instruction_sets", lambda: available)
    found = {name: SimpleNamespace(ordinary=ordinary, passes_check=check) for name, ordinary, check in extensions}
    monkeypatch.setattr(prefold_native, "extensions", lambda: found)


def passes():
    return True


def fails():
    return False


def test_an_extension_that_is_not_chosen_is_never_run(monkeypatch):
    pretend(monkeypatch, ["amx", "avx512"], [("amx", "avx512", lambda: pytest.fail("it ran"))])
    assert choose_instruction_set("avx512") == "avx512"


@pytest.mark.parametrize(
    ("wanted", "chosen", "faulty"),
    [(None, "avx512", "amx"), ("amx", "avx512", "amx"), ("avxvnni", "avx2", "avxvnni"), ("avx512", "avx512", None)],
)
def test_an_extension_that_fails_its_check_gives_way_with_a_warning(monkeypatch, caplog, wanted, chosen, faulty):
    pretend(monkeypatch, ["amx", "avx512", "avxvnni", "avx2"], [("amx", "avx512", fails), ("avxvnni", "avx2", fails)])
    assert choose_instruction_set(wanted) == chosen
    assert [message.split()[1] for message in caplog.messages] == ([faulty] if faulty else [])


def test_an_extension_that_passes_is_taken_quietly_and_an_absent_one_is_refused(monkeypatch, caplog):
    pretend(monkeypatch, ["avxvnni", "avx2", "plain"], [("avxvnni", "avx2", passes)])
    assert [choose_instruction_set(wanted) for wanted in (None, "avx2")] == ["avxvnni", "avx2"]
    assert not caplog.messages
    with pytest.raises(Refusal, match="amx: this processor runs avxvnni, avx2, plain"):
        choose_instruction_set("amx")


def test_an_extension_shares_the_stored_kv_of_its_ordinary_kernels(tiny, monkeypatch):
    best = prefold_native.instruction_sets()[0]
    pretend(monkeypatch, [best], [(best, "older", passes)])
    assert open_engine(tiny).model.backend.arithmetic == "cpu older"


@pytest.mark.parametrize("precision", ["int16", "int8", "int4"])
@pytest.mark.parametrize("name", prefold_native.extensions())
def test_an_extension_gives_the_answers_of_its_ordinary_kernels(tiny, name, precision):
    def answers(instruction_set):
        model = {"precision": precision, "short_sums": False}
        engine = open_engine(tiny, model=model, hardware={"instruction_set": instruction_set})
        return engine.model.backend.arithmetic, bits(generate(engine, branching_prompts(10, seed=1), 6))

    extension = prefold_native.extensions()[name]
    assert extension.passes_check()
    assert answers(name) == answers(extension.ordinary)
