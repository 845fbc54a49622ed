"""Composes `conf/` and the user's arguments with Hydra, without Hydra's global state."""

import re
from collections.abc import Sequence
from copy import copy, deepcopy
from dataclasses import asdict
from functools import cache, lru_cache, reduce
from operator import getitem
from pathlib import Path
from typing import Any, cast

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from pipeline.backends.hardware import detect
from pipeline.config.arguments import Argument
from pipeline.config.validate import check_key, validate
from pipeline.core.options import Options
from pipeline.errors import Refusal, first_line, suggestion

_PACKAGE = Path(__file__).resolve().parent.parent
# Inside the package when installed, and beside it in a checkout.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
CACHED_CONFIGS = 32

ConfigStore.instance().store("prefold_defaults", asdict(Options()))
OmegaConf.register_new_resolver("prefold.conf", lambda: str(CONF), replace=True)


def load_options(arguments: Sequence[str | Argument], config_dir: str | None = None) -> Options:
    composition = Composition([Argument.parse(one) if isinstance(one, str) else one for one in arguments], config_dir)
    if swept := composition.preset_sweep():
        raise Refusal(f"This experiment sweeps {', '.join(argument.key for argument in swept)}. Add -m.")
    return composition.options()


def default_model() -> str:
    return str(_built_in().compose().model.path)


class _ConfigFiles:
    """The config files. Hydra takes 0.1 s to compose them, so what a sweep's jobs or repeated calls share is cached."""

    def __init__(self, config_dir: str | None) -> None:
        search_path = create_config_search_path(str(CONF))
        if config_dir is not None:
            if not Path(config_dir).is_dir():
                raise Refusal(f"--config-dir {config_dir} is not a folder.")
            search_path.prepend("command-line", f"file://{Path(config_dir).resolve()}")
        self.loader = ConfigLoaderImpl(search_path)
        # A store with only our entries. Hydra would merge a calling app's stored `config` into our file.
        store, names = copy(ConfigStore.instance()), ("hydra", "_dummy_empty_config_.yaml", "prefold_defaults.yaml")
        store.repo = {name: node for name, node in store.repo.items() if name in names}
        cast(Any, self.loader.repository.get_schema_source()).store = store
        self.groups = self.loader.list_groups("")
        self.choices = cache(self.loader.repository.get_group_options)
        self._composed = cache(self._compose_groups)
        self.compose = lru_cache(CACHED_CONFIGS)(self._compose)  # callers must not change the result

    def _compose_groups(self, groups: tuple[str, ...]) -> DictConfig:
        config: DictConfig = self.loader.load_configuration("config", list(groups), RunMode.RUN)
        # Hydra's own settings are most of the config, and slow to copy. Only these two are read.
        own = {"runtime": {"choices": config.hydra.runtime.choices}, "sweeper": {"params": config.hydra.sweeper.params}}
        with open_dict(config):
            del config["hydra"]
            config.hydra = own
        return config

    def _compose(self, *overrides: str) -> DictConfig:
        parsed = OverridesParser.create(self.loader).parse_overrides(list(overrides))
        self.loader.validate_sweep_overrides_legal(parsed, RunMode.RUN, from_shell=True)
        groups = tuple(str(item.input_line) for item in parsed if self.choices(item.key_or_group))
        config: DictConfig = deepcopy(self._composed(groups))
        self.loader._apply_overrides_to_config([item for item in parsed if item.input_line not in groups], config)
        return config


@cache
def _built_in() -> _ConfigFiles:
    return _ConfigFiles(None)


class Composition:
    """One job's config. Hydra composes the groups and plain overrides, and literal values are set afterwards."""

    def __init__(self, arguments: Sequence[Argument], config_dir: str | None) -> None:
        self._files = _built_in() if config_dir is None else _ConfigFiles(config_dir)
        self._loader = self._files.loader
        self._arguments = list({argument.key: argument for argument in arguments}.values())  # the last one wins
        self._literals: dict[str, Any] = {}
        overrides = self._overrides()
        self._config = self._load(overrides)
        # The demo's template and stops are not meant for another dataset.
        if self._config.hydra.runtime.choices.get("dataset") == "demo" and "dataset=demo" not in overrides:
            dataset = cast(dict[str, Any], OmegaConf.to_container(self._config.dataset))
            if "dataset.path" in self._literals or not str(dataset.get("path")).startswith("${prefold.conf:}"):
                overrides.append("~dataset")
                self._config = self._load(overrides)
        self._given = overrides

    def _load(self, overrides: list[str]) -> DictConfig:
        try:
            return self._files.compose(*overrides)
        except OverrideParseException as error:
            raise Refusal(f"Cannot read {error.override.lstrip('+')}: {first_line(error)}") from None
        except (HydraException, YAMLError, ValueError) as error:
            cause = "" if error.__cause__ is None else f"\n{first_line(error.__cause__)}"
            raise Refusal(str(error).partition("Config search path")[0].strip() + cause) from None

    def preset_sweep(self) -> list[Argument]:
        """The arguments that an experiment preset sweeps, except keys that the user has set."""
        params = self._config.hydra.sweeper.params or {}
        swept = (Argument.parse(f"{key}={values}") for key, values in params.items())
        return [argument for argument in swept if argument.key not in {given.key for given in self._arguments}]

    def options(self) -> Options:
        options = self._validated(self._config)
        if self._config.hydra.runtime.choices.get("hardware") != "auto":
            return options
        # `auto` has no defaults of its own, and takes those of the hardware that it stands for.
        backend = options.hardware.backend
        name = detect(options.hardware.device).name if backend == "auto" else backend
        if name == "cpu":
            return options
        return self._validated(self._load([*self._given, f"hardware={name}", f"++hardware.backend={backend}"]))

    def _validated(self, composed: DictConfig) -> Options:
        config = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
        OmegaConf.set_struct(config, False)  # a node may be given a key that its file does not have
        try:
            stages = {
                f"dag.{name}.model": node for name, node in config.get("dag", {}).items() if _is_built_in_stage(node)
            }
            for node in (node for node in stages.values() if isinstance(node.get("model"), str)):
                node.model = {"path": node.model}
            literals = {(f"{key}.path" if key in stages else key): value for key, value in self._literals.items()}
            for key, value in literals.items():  # so that YAML can refer to them
                OmegaConf.update(config, key, _escape_interpolation(value), merge=False)
            values = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
        except OmegaConfBaseException as error:
            raise Refusal(f"{error.full_key}: {first_line(error)}") from None
        for key, value in literals.items():
            *groups, name = key.split(".")
            reduce(getitem, groups, values)[name] = value
        for node in values.get("dag", {}).values():
            if _is_built_in_stage(node) and isinstance(node.get("model"), dict):
                for group, preset in self._preset(node["model"].get("path")).items():
                    own = dict(node.get(group) or {})
                    if group == "model":
                        del own["path"]  # the preset's name
                    node[group] = preset | own
        if isinstance(speculation := values.get("speculation"), dict) and speculation.get("model"):
            speculation["model"] = self._preset(speculation["model"]).get("model", {}).get("path", speculation["model"])
        return validate(values)

    def _preset(self, name: object) -> dict[str, Any]:
        """The groups of options that a name in `conf/model` sets. A node's model may be one, as the job's may."""
        if name not in self._files.choices("model"):
            return {}
        preset = self._loader.repository.load_config(f"model/{name}")
        assert preset
        values = cast(dict[str, Any], OmegaConf.to_container(preset.config, resolve=True))
        return values if preset.header.get("package") == "_global_" else {"model": values}

    def _overrides(self) -> list[str]:
        """The arguments that go to Hydra. The literal ones are put in `_literals`."""
        overrides = []
        for argument in self._arguments:
            options = self._files.choices(argument.key.partition("@")[0])
            if argument.sign == "~":
                overrides.append(str(argument))
            elif options and (argument.value in options or not argument.literal_kind):
                overrides.append(self._group_choice(argument, options))
            elif argument.literal_kind:
                self._literals[f"{argument.key}.path" if options else argument.key] = argument.literal()
            else:
                check_key(argument.key, self._files.groups)
                overrides.append(f"++{argument.key}={argument.value}")

        for key in [key for key, value in self._literals.items() if value is not None]:
            for given, other in (("prompt.template", "prompt.file"), ("prompt.file", "prompt.template")):
                if key.endswith(given):
                    self._literals.setdefault(key.removesuffix(given) + other, None)
        return overrides

    def _group_choice(self, argument: Argument, options: list[str]) -> str:
        if argument.value not in options:
            sweep = " To sweep, add -m." if "," in str(argument.value) else ""
            raise Refusal(
                f"{argument.key}={argument.value} is not available.{suggestion(str(argument.value), options)} "
                f"The choices are: {', '.join(options)}.{sweep}"
            )
        # Hydra wants a plus for exactly those groups that have no default.
        primary = self._loader.repository.load_config("config")
        defaults = (primary.defaults_list or []) if primary else []
        has_default = any(getattr(default, "group", None) == argument.key for default in defaults)
        return f"{'' if has_default else '+'}{argument.key}={argument.value}"


def _is_built_in_stage(node: Any) -> bool:
    return isinstance(node, dict | DictConfig) and str(node.get("_target_")).startswith("stages.")


def _escape_interpolation(value: Any) -> Any:
    if isinstance(value, list):
        return [_escape_interpolation(item) for item in value]
    if isinstance(value, dict):
        return {key: _escape_interpolation(item) for key, item in value.items()}
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
