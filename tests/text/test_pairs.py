"""Pairs files and tokenizers."""

import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rnn
from rnn.text.pairs import MAX_SYMBOLS, hold_out
from rnn.text.tokenizers import TOKENIZERS, default_tokenizer, normalize

PAIRS = [("café", "K AE F EY"), ('"hi", he said', "HH AY"), ('5" nail', "N EY L")]
CLEAN = "".join(f"{source}\t{target}\n" for source, target in PAIRS)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.tsv", CLEAN),
        ("a.tsv", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("a.txt", CLEAN.replace("\n", "\r").strip()),
        ("a.tsv", "\n" + CLEAN.replace("\n", "\n \t\n")),
        ("a.tsv", CLEAN.replace("\n", "\t\t\n").replace("\t", " \t ")),
        ("a.tsv", unicodedata.normalize("NFD", CLEAN)),
        ("a.tsv", 'café\tK AE F EY\n"""hi"", he said"\tHH AY\n"5"" nail"\tN EY L\n'),
        ("a.tsv", '"café"\t"K AE F EY"\n"""hi"", he said"\t"HH AY"\n"5"" nail"\t"N EY L"\n'),
        ("a.csv", 'café;K AE F EY\n"""hi"", he said";HH AY\n"5"" nail";N EY L\n'),
        ("a.CSV", 'café,K AE F EY\r\n,\r\n"""hi"", he said",HH AY,\r\n"5"" nail", "N EY L"\r\n'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert rnn.read_pairs(tmp_path / name) == PAIRS


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.tsv", b"a\tb\nc d\n", "a.tsv, line 2: there is no target"),
        ("a.tsv", b"a\tb\n\n\tc\n", "line 3: there is no source"),
        ("a.tsv", b"a\tb\ncaf\xe9\tb\n", "line 2: this is not UTF-8"),
        ("a.tsv", "a\tb\n".encode("utf-16-le"), "line 1: this is not UTF-8"),
        ("a.tsv", b"a" * 10**6 + b"\tb\n", "line 1: the line is longer"),
        ("a.tsv", b"a" * 2001 + b"\tb\n", "line 1: 2,001 characters"),
        ("a.csv", b'a,"b\nc,d\n', "line 2: unexpected end"),
        ("a.tsv", b'a\tb\n"c\td"\te\n', "line 2: a tab stands inside quote marks"),
        ("a.tsv", b"\n", "holds no pairs"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_explained(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=message):
        rnn.read_pairs(tmp_path / name)


@settings(max_examples=300)
@given(st.sampled_from(list(TOKENIZERS)), st.text("ab .,'(\u00a0é\u0947€", max_size=12) | st.text(max_size=12))
def test_tokenizers_are_reversible(name, text):
    split, join = TOKENIZERS[name]
    assert join(split(normalize(text))) == normalize(text)


def test_tokenizer_choices():
    assert TOKENIZERS["words"].split("Oh, it's (so) नमस्ते!") == [
        "Oh",
        ", ",
        "it",
        "'",
        "s",
        " (",
        "so",
        ") ",
        "नमस्ते",
        "!",
    ]
    assert [default_tokenizer(texts) for texts in (["a b", "c d", "e"], ["a b", "c"])] == ["spaces", "chars"]


def test_held_out_sources_are_not_trained_on():
    rest, held = hold_out([(str(i // 2), str(i)) for i in range(400)])
    assert (len(rest), len(held)) == (384, 16) and not dict(rest).keys() & dict(held).keys()


@pytest.mark.parametrize(
    ("top", "lines"),
    [("Made by\tme\nsource\ttarget\n", 2), ("My words\n\n", 1), ("My words\t\n\nword\tphonemes_1\n", 3)],
)
def test_a_title_or_a_header_is_pointed_out(tmp_path, top, lines):
    (path := tmp_path / "a.tsv").write_text(top + CLEAN * 10, "utf-8")
    with pytest.raises(ValueError, match=f"title or a header. Pass --skip-lines {lines}"):
        rnn.read_pairs(path)
    assert rnn.read_pairs(path, skip_lines=lines) == PAIRS * 10


def test_data_that_looks_like_a_header_can_be_kept(tmp_path):
    (path := tmp_path / "a.tsv").write_text("question\tquestion\n" + CLEAN, "utf-8")
    assert rnn.read_pairs(path, skip_lines=0) == [("question", "question"), *PAIRS]


PIECES = [
    b"a",
    b"B",
    b" ",
    b"\t",
    b",",
    b";",
    b'"',
    b"\n",
    b"\r",
    b"\0",
    b"\xef\xbb\xbf",
    b"\xcc\x81",
    b"\xe9",
    b"a\tb\n",
    b"a,b\n",
]


@settings(max_examples=400)
@given(st.sampled_from(["a.tsv", "a.csv"]), st.lists(st.sampled_from(PIECES)).map(b"".join) | st.binary())
def test_any_bytes_give_clean_pairs_or_an_error_that_names_the_file(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    try:
        pairs = rnn.read_pairs(tmp_path / name)
    except ValueError as error:
        assert name in str(error)
    else:
        assert pairs and all(
            0 < len(text) <= MAX_SYMBOLS and text == normalize(text) for pair in pairs for text in pair
        )
