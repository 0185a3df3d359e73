from pathlib import Path

from allennlp_finetune import TransformerLanguageModelReader
from tests import tiny


def reader(family="gpt2", **keys):
    return TransformerLanguageModelReader(tiny.folder(family), **{"cache_directory": False, **keys})


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def rows(the_reader, path):
    """(ids, which of them are targets) of each row."""
    return [
        (instance["input_ids"].tensor.tolist(), instance["target_mask"].tensor.tolist())
        for instance in the_reader.read(path)
    ]


def decode(the_reader, ids):
    return the_reader.tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def targets(the_reader, path):
    """The decoded targets of each row."""
    return [
        decode(the_reader, [token for token, is_target in zip(*row) if is_target])
        for row in rows(the_reader, path)
    ]


def documents(path, **keys):
    the_reader = reader(**keys)
    text = decode(the_reader, [token for ids, _ in rows(the_reader, path) for token in ids])
    return text.split("<|endoftext|>")[:-1]
