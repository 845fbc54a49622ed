"""Every option, with its type, range and default. docs/options.md explains them."""

import json
import re
from dataclasses import field, replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ByteSize, ConfigDict, Field, TypeAdapter
from pydantic.dataclasses import dataclass

from pipeline.core.step import Pooling

_BYTE_SIZE = TypeAdapter(ByteSize)


def parse_size(value: object) -> object:
    """A size such as 2GB or 512Mi in bytes. The pattern comes first, since `ByteSize` reads 1,5GB as one byte."""
    if not isinstance(value, str):
        return value
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)? *(?:[kmgt]i?)?)b?", value.strip().lower())):
        raise ValueError("should be a size such as 512MiB or 2GB")
    return int(_BYTE_SIZE.validate_python(f"{match[1]}b"))


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_json(value: object) -> object:
    """A mapping as JSON text, since options must be hashable."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value


def _as_targets(value: object) -> object:
    values = value if isinstance(value, list | tuple) else [value]
    return [_as_json({"_target_": item} if isinstance(item, str) and item[:1] != "{" else item) for item in values]


def _check_choices(value: object) -> object:
    if not all(isinstance(item, str) and item for item in (value if isinstance(value, list | tuple) else [value])):
        raise ValueError("should be texts that are not empty (in YAML, put quotes round Yes, No and numbers)")
    return value


def _check_answers(value: object) -> object:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError("should be two words such as [yes,no]")
    return value


def _check_thinking(value: object) -> object:
    if value != "auto" and not isinstance(value, bool):
        raise ValueError("should be auto, true or false")
    return value


def _parse_tools(value: object) -> object:
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    return False if value == "false" else value


def _check_device(value: object) -> object:
    if not re.fullmatch(r"cpu|gpu|cuda(:(0|[1-9][0-9]?))?", str(value)):
        raise ValueError("should be cpu, gpu, cuda or a numbered one such as cuda:1")
    return value


NumberType = Literal["float32", "bfloat16", "float16"]
WritePolicy = Literal["write_through_selective", "write_through", "write_back"]
Count = Annotated[int, Field(strict=True, ge=1, lt=2**31)]
Whole = Annotated[int, Field(strict=True, ge=0, lt=2**63)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False, le=1e30)]
Flag = Annotated[bool, Field(strict=True)]
Size = Annotated[int, Field(strict=True, ge=1), BeforeValidator(parse_size)]
Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(_as_list)]

_NO_EXTRAS = ConfigDict(extra="forbid")


DatasetFormat = Literal[
    "csv", "tsv", "json", "jsonl", "parquet", "arrow", "text", "xlsx", "xls", "ods", "media", "documents"
]


@dataclass(frozen=True, config=_NO_EXTRAS)
class DatasetOptions:
    path: Text | None = None
    format: DatasetFormat | None = None
    limit: Whole | None = None
    key: Text | None = None
    delimiter: Annotated[str, Field(pattern=r'^[^"\r\n]$')] | None = None
    quoted: Flag | None = None
    encoding: Text | None = None
    header_row: Whole | None = None
    sheet: Text | None = None
    media: Texts | None = None

    def with_media(self, columns: list[str]) -> "DatasetOptions":
        """These options, as if `media` also named the columns that the data itself declares to be media."""
        return replace(self, media=tuple(dict.fromkeys([*(self.media or ()), *columns]))) if columns else self


@dataclass(frozen=True, config=_NO_EXTRAS)
class ModelOptions:
    path: Text | None = None
    revision: Text | None = None
    precision: Literal["full", "int16", "int8", "int4"] = "full"
    short_sums: Flag = True
    adapter: Text | None = None
    adapter_column: Text | None = None
    trust_remote_code: Flag = False

    @property
    def is_adapted(self) -> bool:
        return bool(self.adapter or self.adapter_column)


@dataclass(frozen=True, config=_NO_EXTRAS)
class HardwareOptions:
    backend: Literal["auto", "cpu", "cuda", "metal", "mlx"] = "auto"
    threads: Annotated[Count, Field(le=1024)] | None = None
    device: Annotated[str, BeforeValidator(_check_device)] | None = None
    dtype: NumberType | None = None
    tensor_parallel: Annotated[Count, Field(le=64)] = 1
    expert_parallel: Annotated[Count, Field(le=64)] = 1
    memory_share: Annotated[Number, Field(gt=0, le=1)] = 0.4
    instruction_set: Text | None = None
    attention: Literal["auto", "triton", "flash2", "flash3", "flash4", "stock"] = "auto"
    triton: Flag = True
    cuda_graphs: Flag = True

    @property
    def ranks(self) -> int:
        """The processes that one model is spread over, each with a device."""
        return self.tensor_parallel * self.expert_parallel


@dataclass(frozen=True, config=_NO_EXTRAS)
class PromptOptions:
    template: Text | None = None
    file: Text | None = None
    system: str | None = None
    chat: Flag = True
    special_tokens: Flag = False
    overflow: Literal["error", "truncate"] | None = None  # None truncates for a model that is given plain text
    max_length: Count | None = None
    thinking: Annotated[Flag | Literal["auto"], BeforeValidator(_check_thinking)] = "auto"
    chat_template: Text | None = None  # a file
    chat_template_kwargs: Annotated[Text, BeforeValidator(_as_json)] | None = None
    # A file, or the list as JSON. False also leaves a tools column unread.
    tools: Annotated[Text | Literal[False], BeforeValidator(_parse_tools)] | None = None
    tool_choice: Text = "auto"
    prefill: str | None = None


@dataclass(frozen=True, config=_NO_EXTRAS)
class MediaOptions:
    enabled: Flag = True
    split_images: Flag = False
    max_image_tokens: Annotated[Count, Field(ge=4)] | None = None
    max_frames: Annotated[Count, Field(le=4096)] = 30
    language: Text | None = None
    translate: Flag = False
    timestamps: Flag = False
    allow_remote: Flag = False
    max_pixels: Annotated[Count, Field(le=2**30)] = 2**27
    max_size: Size = 2**30
    max_seconds: Count = 6 * 3600
    cache_size: Size = 256 * 2**20


@dataclass(frozen=True, config=_NO_EXTRAS)
class SamplingOptions:
    max_tokens: Count = 256
    temperature: Annotated[Number, Field(ge=0)] = 0.0
    top_p: Annotated[Number, Field(gt=0, le=1)] = 1.0
    top_k: Count | None = None
    min_p: Annotated[Number, Field(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[Number, Field(ge=1e-3, le=1e3)] = 1.0
    seed: Whole = 0
    n: Annotated[Count, Field(le=4096)] = 1
    stop: Texts | None = None
    ignore_eos: Flag = False
    logprobs: Annotated[Whole, Field(le=1024)] | None = None
    logprobs_mode: Literal["raw", "processed"] = "raw"
    stop_repetition: Flag = False
    json_schema: Annotated[Text, BeforeValidator(_as_json)] | None = None  # a file, or the schema as JSON
    json_whitespace: Literal["natural", "compact"] | None = None  # None is natural
    regex: Text | None = None
    reasoning: Flag | None = None
    max_reasoning_tokens: Annotated[Whole, Field(lt=2**31)] | None = None
    skip_special_tokens: Flag = True
    # Each is a JSON object: a `_target_` and its settings.
    processors: Annotated[tuple[Text, ...], BeforeValidator(_as_targets)] | None = None
    max_tokens_column: Text | None = None
    temperature_column: Text | None = None
    stop_column: Text | None = None
    json_schema_column: Text | None = None


@dataclass(frozen=True, config=_NO_EXTRAS)
class ClassifyOptions:
    choices: Annotated[Text | tuple[Text, ...], BeforeValidator(_check_choices)] | None = None  # a file, or the list
    choices_column: Text | None = None
    method: Literal["exact", "best", "greedy"] = "exact"
    end_of_turn: Flag = True
    normalize: Literal["none", "tokens", "characters"] = "none"
    text_pair: Text | None = None  # a column or a template


@dataclass(frozen=True, config=_NO_EXTRAS)
class CascadeOptions:
    # conf/dag/cascade.yaml has their defaults, and hands them to its nodes.
    model: Text | None = None
    threshold: Annotated[Number, Field(ge=0, le=1)] | None = None


@dataclass(frozen=True, config=_NO_EXTRAS)
class EmbedOptions:
    # None leaves each to the checkpoint.
    pooling: Pooling | None = None
    normalize: Flag | None = None
    prompt_name: Text | None = None
    prompt: str | None = None


@dataclass(frozen=True, config=_NO_EXTRAS)
class RerankOptions:
    query: Text | None = None  # a column or a template, as is the document
    document: Text | None = None
    instruction: Text | None = None
    answers: Annotated[Texts, BeforeValidator(_check_answers)] | None = None


@dataclass(frozen=True, config=_NO_EXTRAS)
class SplitOptions:
    column: Text = "text"
    tokens: Annotated[Count, Field(ge=8)] | None = None  # one character may be several
    overlap: Whole = 0


@dataclass(frozen=True, config=_NO_EXTRAS)
class EvaluateOptions:
    gold: Text | None = None
    gold_as: Literal["auto", "text", "index", "number", "letter"] = "auto"
    answer: Text | None = None
    pattern: Text | None = None


@dataclass(frozen=True, config=_NO_EXTRAS)
class PrefixMatchOptions:
    enabled: Flag = True
    # One window's column must fit the 32-bit offsets of an Arrow array.
    window_size: Annotated[Size, Field(le=2**31)] = 256 * 2**20


@dataclass(frozen=True, config=_NO_EXTRAS)
class SchedulerOptions:
    max_running: Count = 256
    chunk_tokens: Count = 512
    merge_duplicates: Flag = True
    share_attention: Flag = True


@dataclass(frozen=True, config=_NO_EXTRAS)
class SpeculationOptions:
    method: Literal["none", "ngram", "draft", "mtp", "eagle"] = "none"
    model: Text | None = None
    max_tokens: Annotated[Count, Field(le=256)] = 16

    @property
    def uses_head(self) -> bool:
        """Whether a trained head drafts from the model's hidden states."""
        return self.method in ("mtp", "eagle")


@dataclass(frozen=True, config=_NO_EXTRAS)
class CacheOptions:
    enabled: Flag = True
    page_size: Annotated[Count, Field(le=4096)] = 16
    dtype: Literal[NumberType, "k16v8"] | None = None
    device_size: Size | None = None
    host_size: Annotated[Whole, BeforeValidator(parse_size)] | None = None
    storage: Text | None = None
    storage_size: Size | None = None
    write_policy: WritePolicy = "write_through_selective"


@dataclass(frozen=True, config=_NO_EXTRAS)
class ExecutorOptions:
    backend: Literal["local", "ray"] = "local"
    address: Text | None = None
    workers: Annotated[Count, Field(le=2**16)] | None = None
    prefill_workers: Annotated[Whole, Field(le=2**16)] = 0
    parcel_rows: Count | None = None


@dataclass(frozen=True, config=_NO_EXTRAS)
class OutputOptions:
    path: Text | None = None
    format: Literal["parquet", "arrow", "openai"] = "parquet"
    keep: Texts | None = None
    prefix: str | None = None
    overwrite: Flag = False
    retry_failed: Flag = False
    update: Flag = False
    export: Text | None = None

    @property
    def table_format(self) -> str:
        """The format of the result's table. OpenAI response lines are written from a finished Parquet table."""
        return "arrow" if self.format == "arrow" else "parquet"


@dataclass(frozen=True, config=_NO_EXTRAS)
class Options:
    dag: dict[str, dict[str, Any]] = field(default_factory=dict)
    dataset: DatasetOptions = field(default_factory=DatasetOptions)
    model: ModelOptions = field(default_factory=ModelOptions)
    hardware: HardwareOptions = field(default_factory=HardwareOptions)
    prompt: PromptOptions = field(default_factory=PromptOptions)
    media: MediaOptions = field(default_factory=MediaOptions)
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    classify: ClassifyOptions = field(default_factory=ClassifyOptions)
    cascade: CascadeOptions = field(default_factory=CascadeOptions)
    embed: EmbedOptions = field(default_factory=EmbedOptions)
    rerank: RerankOptions = field(default_factory=RerankOptions)
    split: SplitOptions = field(default_factory=SplitOptions)
    evaluate: EvaluateOptions = field(default_factory=EvaluateOptions)
    prefix_match: PrefixMatchOptions = field(default_factory=PrefixMatchOptions)
    scheduler: SchedulerOptions = field(default_factory=SchedulerOptions)
    speculation: SpeculationOptions = field(default_factory=SpeculationOptions)
    cache: CacheOptions = field(default_factory=CacheOptions)
    executor: ExecutorOptions = field(default_factory=ExecutorOptions)
    output: OutputOptions = field(default_factory=OutputOptions)
    dry_run: Flag = False
    estimate: Flag = False
