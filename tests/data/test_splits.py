from collections import Counter

import pytest

from autotune.data.sources import survey
from autotune.data.splits import split_blocks


def blocks_of(folder, documents):
    for index, text in enumerate(documents):
        (folder / f"{index:05}.txt").write_text(text)
    return list(split_blocks(survey([str(folder)])))


def numbered(start, count):
    return "".join(f"line {number} é\n" for number in range(start, start + count))


@pytest.mark.parametrize("lines_per_document", [300_000, 100])
def test_one_percent_each_is_held_out_and_nothing_is_lost_or_shared(tmp_path, lines_per_document):
    documents = [numbered(start, lines_per_document) for start in range(0, 300_000, lines_per_document)]
    blocks = blocks_of(tmp_path, documents)
    whole = "".join(documents).encode()
    assert b"".join(block.text for block in blocks) == whole
    sizes, splits_of_line = Counter(), Counter()
    for block in blocks:
        sizes[block.split] += len(block.text)
        splits_of_line.update(block.text.splitlines())
    assert set(splits_of_line.values()) == {1}
    for split in ("validation", "test"):
        assert sizes[split] / len(whole) == pytest.approx(0.01, rel=0.2)


@pytest.mark.parametrize("text", ["語" * 700, "x" * 2048, "word " * 5000])
def test_any_corpus_large_enough_has_all_three_splits_in_whole_characters(tmp_path, text):
    blocks = blocks_of(tmp_path, [text])
    assert {block.split for block in blocks} == {"train", "validation", "test"}
    assert "".join(block.text.decode() for block in blocks) == text
