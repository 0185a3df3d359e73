import os
import shutil

import pytest
from allennlp.common.checks import ConfigurationError
from hypothesis import given
from hypothesis import strategies as st

from allennlp_finetune.data.errors import DataError
from tests import runs, tiny
from tests.data.reading import decode, documents, reader, rows, write


def held_out_alone(lines, fraction=0.1):
    """The split of a single file in every release."""
    return [line for n, line in enumerate(lines, 1) if n * (5**0.5 - 1) / 2 % 1 < fraction]


def test_a_file_is_split_alike_alone_and_among_others():
    first, second = [f"a{n}" for n in range(101)], [f"b{n}" for n in range(100)]
    runs.write_lines("a.txt", first), runs.write_lines("b.txt", second)
    held_out = documents("b.txt#validation")
    assert held_out == held_out_alone(second) and len(held_out) == 10
    assert not set(held_out) & set(documents("*.txt#train"))


def test_no_list_of_files_puts_a_document_on_both_sides():
    readers = {one: reader(validation_fraction=one) for one in (0.1, 0.5, 0.8)}

    def side(paths, name, fraction):
        try:
            found = rows(readers[fraction], [f"{path}#{name}" for path in paths])
        except DataError as error:
            assert "none falls on this side" in str(error)
            return set()
        text = decode(readers[fraction], [token for ids, _ in found for token in ids])
        return set(text.split("<|endoftext|>")[:-1])

    @given(
        st.lists(st.integers(1, 30), min_size=1, max_size=5), st.sampled_from([*readers]), st.data()
    )
    def check(sizes, fraction, data):
        lines = {f"{f}.txt": [f"{f} {n}" for n in range(size)] for f, size in enumerate(sizes)}
        for name in lines:
            runs.write_lines(name, lines[name])
        some = st.lists(st.sampled_from([*lines]), min_size=1, unique=True)
        first, second = data.draw(some), data.draw(some)
        trained, validated = side(first, "train", fraction), side(second, "validation", fraction)
        assert not trained & validated
        shared = {line for name in set(first) & set(second) for line in lines[name]}
        assert shared <= trained | validated

    check()


@pytest.mark.parametrize("document", ["file", "line"])
def test_a_folder_of_short_files_is_split_too(document):
    for number in range(200):
        write(f"d/{number}.txt", f"text {number}\n")
    held_out = documents("d#validation", document=document)
    assert 10 <= len(held_out) <= 30
    assert len({*held_out, *documents("d#train", document=document)}) == 200
    shutil.move("d", "elsewhere")
    assert documents("elsewhere#validation", document=document) == held_out


@pytest.mark.parametrize(
    "train, validation",
    [
        ("d/a.txt", "d/a.txt"),
        ("d/a.txt", "d/a.txt#validation"),
        ("d#train", "d/a.txt"),
        ("d/*.txt#train", "./d/a.txt#train"),
        (["d/b.txt", "d/a.txt"], "link.txt"),
    ],
)
def test_paths_that_share_documents_are_refused(train, validation):
    for name in ("d/a.txt", "d/b.txt"):
        write(name, "\n".join(tiny.sentences(40)))
    os.symlink("d/a.txt", "link.txt")
    paths = {"train_data_path": train, "validation_data_path": validation}
    with pytest.raises(ConfigurationError, match="both read the same documents of .*allow_overlap"):
        runs.build(runs.lm_config(paths))
    runs.build(runs.lm_config({**paths, "dataset_reader.allow_overlap": True}), "allowed")
    sides = {"train_data_path": "d#train", "validation_data_path": "link.txt#validation"}
    runs.build(runs.lm_config(sides), "split")


def test_overlap_is_refused_for_the_split_reader_and_not_for_stock_ones():
    config = runs.classifier_config({"trainer.optimizer": "adam"}, rows=40)
    path = config["validation_data_path"] = config["train_data_path"]
    runs.build(config)
    config["dataset_reader"] = {"type": "split", "reader": config["dataset_reader"]}
    with pytest.raises(ConfigurationError, match="both read the same documents"):
        runs.build({**config, "validation_data_path": f"{path}#validation"}, "split")


def test_one_file_gives_two_sides_whatever_the_row_length():
    path = runs.write_lines("a.txt", range(100))
    held_out = documents(f"{path}#validation", validation_fraction=0.2, max_length=7)
    rest = documents(f"{path}#train", validation_fraction=0.2)
    assert len(held_out) == 20 and 8 <= sum(int(number) % 2 for number in held_out) <= 12
    assert sorted(held_out + rest) == sorted(documents(path))
    with pytest.raises(ConfigurationError, match="none falls on this side"):
        documents(f"{path}#validation", document="file")


def test_two_readers_must_split_a_file_alike():
    config = runs.lm_config({"train_data_path": "train.txt#train"})
    config["validation_data_path"] = "./train.txt#validation"
    config["validation_dataset_reader"] = {**config["dataset_reader"], "validation_fraction": 0.3}
    with pytest.raises(
        ConfigurationError, match="'validation_fraction' is 0.1 in 'dataset_reader'"
    ):
        runs.build(config)


def test_the_split_reader_does_the_same_for_a_stock_reader():
    config = runs.classifier_config(rows=40)
    path = config["train_data_path"]
    config["dataset_reader"] = {"type": "split", "reader": config["dataset_reader"]}
    config.update(train_data_path=f"{path}#train", validation_data_path=f"{path}#validation")
    split = runs.build(config).trainer.data_loader.reader
    sides = [
        [" ".join(token.text for token in i["tokens"][1:-1]) for i in split.read(path + side)]
        for side in ("#train", "#validation", "")
    ]
    assert [len(side) for side in sides] == [35, 5, 40] and not {*sides[0]} & {*sides[1]}
    assert sorted(sides[0] + sides[1]) == sorted(sides[2]) == sorted(tiny.sentences(40))


@pytest.mark.parametrize("wrapper", ["simple loader", "sharded reader"])
def test_overlap_is_refused_behind_allennlps_own_parts(wrapper):
    config = runs.lm_config({"validation_data_path": "train.txt"})
    if wrapper == "simple loader":
        config["data_loader"]["type"] = "simple"
    else:
        config["dataset_reader"] = {"type": "sharded", "base_reader": config["dataset_reader"]}
    with pytest.raises(ConfigurationError, match="both read the same documents"):
        runs.build(config)
