"""Reads what sentence-transformers saves beside a model: its pooling, further layers, prompts and maximum length."""

import json
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Any, Literal, TypeVar

import numpy as np
import safetensors.torch
import xxhash
from pydantic import BaseModel, NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

from pipeline.core.step import Pooling
from pipeline.errors import Refusal, first_line
from pipeline.models.pooled.head import Head, Layer, ReadTensor, Vector, dense, layer_norm, normalized

T = TypeVar("T")
MODULES_FILE = "modules.json"
TRANSFORMER_FILE = "sentence_bert_config.json"
# Each mode's name, its flag in older files, and our name. Older files join several modes in this order.
POOLINGS: dict[str, tuple[str, Pooling]] = {
    "cls": ("pooling_mode_cls_token", "first"),
    "max": ("pooling_mode_max_tokens", "max"),
    "mean": ("pooling_mode_mean_tokens", "mean"),
    "mean_sqrt_len_tokens": ("pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_length"),
    "weightedmean": ("pooling_mode_weightedmean_tokens", "weighted_mean"),
    "lasttoken": ("pooling_mode_lasttoken", "last"),
}
# Arguments for transformers that decide how fast a model runs, and not what it computes.
HARMLESS_ARGUMENTS = {"attn_implementation", "dtype", "torch_dtype", "padding_side", "trust_remote_code", "use_cache"}
LAYER_NORM_EPSILON = 1e-5


class _Module(BaseModel):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The class's name. Its module differs between versions. Another package's class keeps its whole name."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _Model(BaseModel):
    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None


class _Transformer(BaseModel, extra="allow"):
    max_seq_length: PositiveInt | None = None
    query_length: PositiveInt | None = None
    document_length: PositiveInt | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction", "sequence-classification", "text-generation", "any-to-any"] = (
        "feature-extraction"
    )
    modality_config: dict[str, dict[str, Any]] = {}
    processing_kwargs: dict[str, dict[str, Any]] = {}
    query_expansion: None = None


class _Pooling(BaseModel, extra="allow"):
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True


class _Dense(BaseModel):
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False
    module_input_name: Literal["sentence_embedding", "scores"] = "sentence_embedding"


class LogitScore(BaseModel):
    """A language model's relevance: the logit of one next token, less that of another if there is one."""

    true_token_id: NonNegativeInt
    false_token_id: NonNegativeInt | None = None


class SentenceModules:
    """`read_file` gives a file of the checkpoint, or None. `width` is that of the model's hidden states."""

    def __init__(self, name: str, read_file: Callable[[str], bytes | None], model_type: str, width: int) -> None:
        self._name, self._read_file, self._digest = name, read_file, xxhash.xxh3_128()
        model = self._parse("config_sentence_transformers.json", _Model)
        self.is_cross_encoder = model.model_type == "CrossEncoder"
        self.prompts = {key: text or "" for key, text in model.prompts.items()}
        self.default_prompt_name, self.dimensions = model.default_prompt_name, model.truncate_dim

        first, *others = self._parse(MODULES_FILE, list[_Module]) or [_Module(type="(none)")]
        if first.kind != "Transformer":
            raise self._not_run(f"the module {first.kind}")
        if first.path not in ("", "."):
            raise Refusal(f"{name} keeps its model in {first.path}. Save it again with a newer sentence-transformers.")
        self._read_transformer(model_type)

        self.head: Head | None = None  # None if it does not pool
        self.pools_prompt = True
        self.logit_score: LogitScore | None = None
        for module in others:
            self._add(module, width)
        if not (self.head or self.is_cross_encoder):
            raise Refusal(f"{name} has no Pooling module in its {MODULES_FILE}, so it gives no vector for a text.")
        self.digest = self._digest.hexdigest()

    def _read_transformer(self, model_type: str) -> None:
        # Early versions named the file after the model's type.
        file = TRANSFORMER_FILE if self._read_file(TRANSFORMER_FILE) else f"sentence_{model_type}_config.json"
        config = self._parse(file, _Transformer)
        processing = {key: dict(value) for key, value in config.processing_kwargs.items()}
        self.max_length: int | None = config.max_seq_length
        self.max_lengths = {"query": config.query_length, "document": config.document_length}
        self.lowercases = config.do_lower_case
        self.uses_chat_template = "message" in config.modality_config
        self.chat_takes_parts = config.modality_config.get("message", {}).get("format") == "structured"
        self.chat_variables = processing.get("chat_template", {})
        output = config.modality_config.get("text", {}).get("method_output_name", "last_hidden_state")
        if output not in ("last_hidden_state", "logits"):
            raise self._not_run(f"the output {output} in {file}")
        given = {key: value for key, value in (config.model_extra or {}).items() if key.endswith(("_args", "_kwargs"))}
        for group, arguments in (given | {key: processing.get(key) for key in ("text", "common")}).items():
            for key, value in arguments.items() if isinstance(arguments, dict) else ():
                if key in ("max_length", "model_max_length") and isinstance(value, int) and value > 0:
                    self.max_length = value
                elif key not in HARMLESS_ARGUMENTS:
                    raise self._not_run(f"the setting {group}.{key} in {file}")

    def _add(self, module: _Module, width: int) -> None:
        folder, head = PurePosixPath(module.path), self.head
        if folder.is_absolute() or ".." in folder.parts:
            raise Refusal(f"The {MODULES_FILE} of {self._name} names {module.path}, which is outside its folder.")
        config = str(folder / "config.json")
        if module.kind == "Pooling" and not head:
            poolings = self._poolings(config)
            self.head = Head(poolings, (), width * len(poolings))
        elif module.kind == "LogitScore" and self.is_cross_encoder and not head:
            self.logit_score = self._parse(config, LogitScore)
        elif module.kind == "Normalize" and head:
            self.head = head._replace(layers=(*head.layers, normalized))
        elif module.kind == "LayerNorm" and head:
            layer = layer_norm(self._tensors(folder), "norm", head.size, True, LAYER_NORM_EPSILON)
            self.head = head._replace(layers=(*head.layers, layer))
        elif module.kind == "Dense" and head:
            shape = self._parse(config, _Dense)
            self.head = Head(head.poolings, (*head.layers, self._dense(shape, folder, head.size)), shape.out_features)
        elif module.kind != "Dropout":
            is_known = module.kind in ("Normalize", "LayerNorm", "Dense")
            raise self._not_run(f"the module {module.kind}" + (" before any pooling" if is_known else ""))

    def _poolings(self, file: str) -> tuple[Pooling, ...]:
        if self._read_file(file) is None:
            raise Refusal(f"{self._name} has no {file}, which its {MODULES_FILE} calls for.")
        config = self._parse(file, _Pooling)
        flagged = [mode for mode, (flag, _) in POOLINGS.items() if (config.model_extra or {}).get(flag)]
        given = config.pooling_mode or flagged or "mean"
        modes, self.pools_prompt = [given] if isinstance(given, str) else given, config.include_prompt
        if unknown := [mode for mode in modes if mode not in POOLINGS]:
            raise self._not_run(f"the pooling mode {unknown[0]}")
        return tuple(POOLINGS[mode][1] for mode in modes)

    def _dense(self, config: _Dense, folder: PurePosixPath, inputs: int) -> Layer:
        read, outputs, activation = self._tensors(folder), config.out_features, config.activation_function
        activation = activation.rpartition(".")[2].lower() if activation.startswith("torch.") else activation
        layer = dense(read, "linear", outputs, inputs, config.bias, activation)
        if not config.use_residual:
            return layer
        if inputs == outputs:
            return lambda x: layer(x) + np.asarray(x, np.float32)
        residual = dense(read, "residual", outputs, inputs, bias=False)
        return lambda x: layer(x) + residual(x)

    def _tensors(self, folder: PurePosixPath) -> ReadTensor:
        file = str(folder / "model.safetensors")
        if (content := self._content(file)) is None:
            raise Refusal(
                f"{self._name} has no {file}. Only safetensors are read, since a pickle can run code. "
                "If you trust it, load it with sentence-transformers and save it again."
            )
        try:
            tensors = safetensors.torch.load(content)
        except safetensors.SafetensorError as error:
            raise Refusal(f"Cannot read {file} of {self._name}: {error}. Copy or download it again.") from None

        def read(name: str, shape: tuple[int, ...]) -> Vector:
            if name not in tensors or tensors[name].shape != shape:
                raise Refusal(f"{file} of {self._name} has no {name} of shape {shape}, which its modules call for.")
            return tensors[name].float().numpy()

        return read

    def _parse(self, file: str, kind: type[T]) -> T:
        try:
            return TypeAdapter(kind).validate_python(json.loads(self._content(file) or b"{}"))
        except ValidationError as error:
            problem = error.errors()[0]
            fault = ": ".join([*map(str, problem["loc"]), problem["msg"]])
        except (ValueError, RecursionError) as error:
            fault = first_line(error)
        raise Refusal(f"Cannot use {file} of {self._name}: {fault}.")

    def _content(self, file: str) -> bytes | None:
        content = self._read_file(file)
        self._digest.update(content or b"")
        return content

    def _not_run(self, part: str) -> Refusal:
        return Refusal(f"{self._name} is a sentence-transformers model with {part}, which Prefold does not run.")
