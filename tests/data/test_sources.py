import pytest

from autotune.core.errors import InputError
from autotune.data.sources import survey

TEXT = "Café au lait, “très tôt”.\nA second line.\n" * 100


def fingerprint(path, content):
    path.write_bytes(content)
    corpus = survey([str(path)])
    return corpus.fingerprint, corpus.size


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_text_is_the_same_however_it_was_saved(tmp_path, encoding, newline):
    saved = fingerprint(tmp_path / "saved.txt", TEXT.replace("\n", newline).encode(encoding))
    assert saved == fingerprint(tmp_path / "clean.txt", TEXT.encode())


def test_an_edited_file_is_read_again(tmp_path):
    assert fingerprint(tmp_path / "a.txt", b"one text") != fingerprint(tmp_path / "a.txt", b"another text")


def test_damage_is_reported_with_its_line(tmp_path):
    (tmp_path / "a.txt").write_bytes(TEXT.encode() + b"broken \xff here\n")
    with pytest.raises(InputError, match=r"a\.txt, line 201"):
        survey([str(tmp_path)])


def test_a_folder_gives_its_text_and_says_what_it_left_out(tmp_path):
    for name, content in {
        "b.txt": b"text", "deep/a.md": b"more", "cover.png": b"\x89PNG\0\0", "blank.txt": b" \n",
        ".git/config": b"hidden", "runs/1/journal.jsonl": b"{}", "runs/1/logs/driver.log": b"log",
    }.items():  # fmt: skip
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    corpus = survey([str(tmp_path), str(tmp_path / "b.txt")])
    assert [file.name for file in corpus.files] == ["b.txt", "a.md"]
    assert "cover.png" in corpus.notes[0]


def test_the_demo_corpus_is_there_without_a_download():
    assert survey([]).size > 4e6
