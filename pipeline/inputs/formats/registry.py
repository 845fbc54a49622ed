"""The dataset formats. A new one is a `Reader` in this package, a line here, and its name in `DatasetOptions`."""

from typing import NamedTuple

from pipeline.inputs.formats.columnar import ColumnarReader
from pipeline.inputs.formats.delimited import DelimitedReader
from pipeline.inputs.formats.documents import DocumentReader
from pipeline.inputs.formats.json_rows import JsonReader
from pipeline.inputs.formats.media_folder import MediaReader
from pipeline.inputs.formats.ods import OdsReader
from pipeline.inputs.formats.plain_text import PlainTextReader
from pipeline.inputs.formats.workbook import WorkbookReader
from pipeline.inputs.formats.xls import XlsReader
from pipeline.inputs.reader import Reader


class Format(NamedTuple):
    """How to recognise and read one value of `dataset.format`."""

    reader: type[Reader]
    suffixes: list[str]  # of file names, in lower case
    options: tuple[str, ...] = ()  # the `dataset.*` options that it takes and other formats refuse


FORMATS = {
    "csv": Format(DelimitedReader, ["csv"], ("delimiter", "quoted", "encoding", "header_row")),
    "tsv": Format(DelimitedReader, ["tsv", "tab"], ("delimiter", "quoted", "encoding", "header_row")),
    "json": Format(JsonReader, ["json"], ("encoding",)),
    "jsonl": Format(JsonReader, ["jsonl", "ndjson"], ("encoding",)),
    "parquet": Format(ColumnarReader, ["parquet", "pq"]),
    "arrow": Format(ColumnarReader, ["arrow", "feather", "ipc"]),
    "text": Format(PlainTextReader, ["txt"], ("encoding",)),
    "xlsx": Format(WorkbookReader, ["xlsx", "xlsm"], ("header_row", "sheet")),
    "xls": Format(XlsReader, ["xls"], ("header_row", "sheet")),
    "ods": Format(OdsReader, ["ods"], ("header_row", "sheet")),
    "media": Format(MediaReader, []),  # `media_folder.is_media` knows their suffixes
    "documents": Format(DocumentReader, [], ("encoding",)),  # and `documents.document_kind` theirs
}
