"""Runs llama.cpp's own converter on tiny checkpoints, in a process of its own, since it brings its own gguf package."""

import json
import logging
import os
import sys
from pathlib import Path

from tests.support.tools import require, run

ROOT = Path(__file__).parents[2]
SOURCE = Path(os.environ.get("LLAMA_CPP_SOURCE", ROOT / "build" / "llama.cpp-source"))


def convert(folders):
    """Write each folder's `model.gguf` in float32. `folders` has the converter's further options for each."""
    require((SOURCE / "convert_hf_to_gguf.py").is_file(), "llama.cpp's source, which .ci/run downloads,")
    jobs = json.dumps({str(folder): options for folder, options in folders.items()})
    run(sys.executable, "-m", __name__, jobs, cwd=ROOT)


def _main(jobs):
    sys.path[:0] = [str(SOURCE), str(SOURCE / "gguf-py")]
    import convert_hf_to_gguf
    from conversion.base import TextModel

    from tests.support.gguf_files import add_metadata, tokenizer_metadata

    def with_our_tokenizer(model, *arguments, prepare=TextModel.prepare_metadata, **named):
        """The converter knows only published tokenizers."""
        model.set_vocab = lambda: add_metadata(model.gguf_writer, tokenizer_metadata(model.dir_model))
        prepare(model, *arguments, **named)

    TextModel.prepare_metadata = with_our_tokenizer
    logging.disable(logging.INFO)
    for folder, options in jobs.items():
        sys.argv[1:] = [folder, "--outtype", "f32", "--outfile", f"{folder}/model.gguf", *options]
        convert_hf_to_gguf.main()


if __name__ == "__main__":
    _main(json.loads(sys.argv[1]))
