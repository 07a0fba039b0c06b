"""Every command reads a saved form of a file as it reads the clean file, or names the cause."""

import bz2
import gzip
import json
import lzma
import os
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rnn
from rnn.cli import main
from rnn.text import lines
from rnn.text.sources import SourceLayout, source_chunks
from tests.helpers import SMALL

PAIRS = [("abé", "É B A"), ("dc", "C D"), ("bad", "D A B")]


def table(template, top=""):
    return top + "".join(template.format(*pair, i) for i, pair in enumerate(PAIRS))


CLEAN = table("{}\t{}\n")
JSON_LINES = "".join(json.dumps({"word": word, "ipa": ipa}) + "\n" for word, ipa in PAIRS)
FORMS = {
    "semicolons.csv": table("{};{}\r\n"),
    "commas.txt": table("{},{}\n"),
    "tabs.csv": CLEAN,
    "quoted.tsv": table('"{}"\t"{}"\n'),
    "line-break.csv": table('"{}\n",{}\n'),
    "line-break.tsv": table('"{}\n"\t{}\n'),
    "header.csv": table("{},{}\n", "Word, IPA\n"),
    "header.tsv": table("{}\t{}\n", "text\tcategory\n"),
    "target-first.tsv": table("{1}\t{0}\n", "target\tsource\n"),
    "empty-columns.tsv": table("\t{}\t\t{}\t\n"),
    "python-on-windows.csv": table("{},{}\r\r\n"),
    "old-mac.tsv": table("{}\t{}\r"),
    "joined.tsv": table("\ufeff{}\t{}\n"),
    "no-last-line-end.txt": table("{};{}\n").strip(),
    "excel.txt": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "big-endian.txt": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf-32.txt": CLEAN.encode("utf-32"),
    "a.tsv.gz": gzip.compress(CLEAN.encode()),
    "a.csv.bz2": bz2.compress(table("{},{}\n").encode("utf-16")),
    "a.jsonl.xz": lzma.compress(JSON_LINES.encode()),
    "unpacked.tsv.gz": CLEAN,
    "a.jsonl": JSON_LINES,
    "json.txt": JSON_LINES,
    "nested.jsonl": "".join(json.dumps({"a": {"word": word, "ipa": ipa.split()}}) + "\n" for word, ipa in PAIRS),
    "arrays.jsonl": "".join(json.dumps(pair) + "\n" for pair in PAIRS),
    "cmudict.dict": table("{}(2) {} # a note, with a comma\n", ";;; # a comment\n"),
    "tabs.dic": table("{}(2)\t\t{}\n"),
    "lexicon.txt": table("{}  {}\n"),
}


@pytest.fixture
def write(tmp_path):
    def write(name, data):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return tmp_path / name

    return write


@pytest.fixture
def run(capsys):
    """A command's exit status, output and errors."""
    return lambda *words: (main(list(map(str, words))), *capsys.readouterr())


def sources(path, seen="", **options):
    layout = SourceLayout(**options, has_seen=lambda character: character in seen)
    return [text for chunk in source_chunks(str(path), layout) for _, text in chunk]


@pytest.mark.parametrize("name", FORMS)
def test_a_saved_form_gives_the_result_of_the_clean_file(folder, write, run, name):
    path, model = write(name, FORMS[name]), folder / "model"
    assert rnn.read_pairs(path) == PAIRS
    assert run("evaluate", model, path)[:2] == (0, "3 sources: sequence error 0.00%, token error 0.00%\n")
    status, out, _ = run("predict", model, path)
    assert (status, out.replace(" \t", "\t")) == (0, CLEAN)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.tsv", CLEAN.encode("latin-1"), "line 1: this is not UTF-8 text; name its encoding, as in --encoding"),
        ("a.xlsx", b"PK\x03\x04\x14\0", "save it as CSV"),
        ("a.xls", b"\xd0\xcf\x11\xe0\xa1", "save it as CSV"),
        ("a.tsv.gz", gzip.compress(CLEAN.encode())[:-9], "damaged or cut short"),
        ("a.tsv.xz", lzma.compress(CLEAN.encode())[:12] + bytes(99), "damaged or cut short"),
        ("a.txt", CLEAN.encode("utf-16")[:-1], "not UTF-16 text"),
        ("a.csv", "1,5;eins komma fünf\n2,5;zwei komma fünf\n", "--format csv or --format semicolons"),
        ("a.csv", "word,ipa\nab,B A\nHello, Tom,T O M\n", "line 3: there are more columns than in the header"),
        ("a.tsv", CLEAN * 400 + '"a\nb"\tB A\n', "--format quoted-tsv"),
        ("a.tsv", table("{2}\t{0}\t{1}\n", "\tmot\tsons\n"), "1 '', 2 'mot', 3 'sons'. Choose with --source-column"),
        ("a.tsv", table("{}\t{}\n", "My words\nword\tipa\n"), "title or a header. Pass --skip-lines 2"),
        ("a.tsv", "My words\n\n" + CLEAN * 3, "title or a header. Pass --skip-lines 1"),
        ("a.csv", table("{},{}\n", "Words\nword,ipa\n"), "title or a header. Pass --skip-lines 2"),
        ("a.csv", table("{},{}\n", "Source,Target\nword,ipa\n"), "title or a header. Pass --skip-lines 2"),
        ("a.json", json.dumps(PAIRS, indent=1), "line 1: this is not JSON Lines"),
        ("a.jsonl", "[" * 90_000, "line 1: this is not JSON Lines"),
        ("a.jsonl", '{"a": "\\ud800", "b": "c"}', "not text"),
        ("a.jsonl", JSON_LINES * 400 + '{"other": "a"}', "line 1201: this record has none of the keys"),
        ("a.csv", '"a\n",' * 30_000, "a quoted record is longer"),
    ],
    ids=range(19),
)
def test_every_command_names_the_cause(folder, write, run, tmp_path, name, data, message):
    path, model = write(name, data), folder / "model"
    for command in ("train", path, "--out", tmp_path / "m"), ("evaluate", model, path), ("predict", model, path):
        status, _, error = run(*command)
        assert status == 1 and message in error.splitlines()[-1]


@pytest.mark.parametrize(
    ("name", "text", "shown", "columns"),
    [
        ("a.tsv", table("{}\tV;PST\t{}\n"), "1 'abé', 2 'V;PST', 3 'É B A'", (1, 3)),
        ("a.tsv", table("{}\t1.0\t{}\n"), "1 'abé', 2 '1.0', 3 'É B A'", (None, 3)),
        ("lexiconp.txt", table("{} 1.0 {}\n"), "1 'abé', 2 '1.0', 3 'É B A'", (1, 3)),
        ("a.csv", table("{2},{0},{1}\n", ",word,ipa\n"), "1 '', 2 'word', 3 'ipa'", ("word", "IPA")),
        ("a.csv", table("{2},{0},{1}\n", ",0,1\n"), "1 '', 2 '0', 3 '1'", (2, 3)),
        ("a.jsonl", table('{{"n": {2}, "a": "{0}", "b": "{1}"}}\n'), "1 'n', 2 'a', 3 'b'", ("a", "b")),
    ],
)
def test_more_than_two_columns_must_be_chosen(write, name, text, shown, columns):
    path = write(name, text)
    with pytest.raises(ValueError, match=f"{shown}. Choose with --source-column and --target-column"):
        rnn.read_pairs(path)
    assert rnn.read_pairs(path, source_column=columns[0], target_column=columns[1]) == PAIRS


def test_a_third_column_far_down_is_noticed(write):
    path = write("a.tsv", CLEAN * 400 + "ab\tV;PST\tB A\n")
    with pytest.raises(ValueError, match="line 1201: more columns are in use"):
        rnn.read_pairs(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source_column": "mot"}, "there is no column 'mot'"),
        ({"target_column": 4}, "there is no column 4"),
        ({"target_column": 0}, "numbered from 1"),
        ({"target_column": "ipa"}, "more than one column 'ipa'"),
        ({"source_column": 1}, "3 columns are in use"),
        ({"source_column": 1, "target_column": "word"}, "a column each"),
        ({"encoding": "klingon"}, "no text encoding 'klingon'"),
        ({"encoding": "zlib"}, "no text encoding 'zlib'"),
        ({"format": "xml"}, "format must be one of"),
    ],
)
def test_a_wrong_option_is_explained(write, options, message):
    with pytest.raises(ValueError, match=message):
        rnn.read_pairs(write("a.tsv", table("{0}\t{1}\t{1}\n", "word\tipa\tipa\n")), **options)


def test_a_header_is_skipped_and_reported_or_settled_by_naming_the_columns(write, capsys):
    assert rnn.read_pairs(write("a.csv", table("{},{}\n", "word,ipa\n"))) == PAIRS
    assert "a.csv, line 1: skipped the header: 1 'word', 2 'ipa'" in capsys.readouterr().err
    path = write("b.csv", table("{1},{0}\n", "Mes mots\n\nSons,Mot\n"))
    assert rnn.read_pairs(path, source_column="mot", target_column="sons") == PAIRS


def test_a_first_pair_in_another_case_or_script_is_data(write):
    assert rnn.read_pairs(write("a.tsv", "Ωmega\to m\n" + CLEAN * 10)) == [("Ωmega", "o m"), *PAIRS * 10]


@pytest.mark.parametrize(
    ("name", "text", "options", "first"),
    [
        ("a.csv", "Hello, Tom\tSalut, Tom\n", {}, ("Hello, Tom", "Salut, Tom")),
        ("a.csv", "1,5;eins komma fünf\n2;zwei\n", {}, ("1,5", "eins komma fünf")),
        ("a.csv", "1,5;eins komma fünf\n", {"format": "semicolons"}, ("1,5", "eins komma fünf")),
        ("a.csv", "input;output\n" + "1,5;eins komma fünf\n" * 20, {}, ("1,5", "eins komma fünf")),
        ("excel.txt", '"Hello, Tom"\tSalut\nGo.\tVa !\n', {}, ("Hello, Tom", "Salut")),
        ("a.tsv", '"Hi."\tSalut, Tom\nGo.\tVa !\n', {}, ('"Hi."', "Salut, Tom")),
        ("a.jsonl", '{"a": 1.50, "b": "x\\ty"}\n', {}, ("1.50", "x y")),
    ],
)
def test_marks_inside_a_field_do_not_split_it(write, name, text, options, first):
    path = write(name, text)
    assert rnn.read_pairs(path, **options)[0] == first and sources(path, ',;" ', **options)[0] == first[0]


@pytest.mark.parametrize("text", ["Who is there?\nPlease close the door.\n", table("{} = {}\n"), table("{}|{}\n")])
def test_other_text_with_spaces_is_not_taken_for_a_lexicon(write, text):
    with pytest.raises(ValueError, match="line 1: there is no target"):
        rnn.read_pairs(write("a.txt", text))


@pytest.mark.parametrize(
    ("text", "seen"),
    [("1,5\n2,5\n", ","), ("K AE T\nD AO G\n", " "), ('"a"\n"b"\n', '"'), ("a,b\n", ""), ("word\ntext\n", "")],
)
def test_a_plain_list_of_sources_is_taken_whole(write, text, seen):
    assert sources(write("a.txt", text), seen) == text.splitlines()


@pytest.mark.parametrize(("name", "last"), [("a.csv", ""), ("a.txt", "\tcow")])
def test_a_list_of_pronunciations_is_not_taken_for_a_lexicon(write, name, last):
    assert sources(write(name, f"K AE T\nD AO G\nK AW{last}\n"), " ") == ["K AE T", "D AO G", "K AW"]


def test_predict_asks_about_a_csv_file_whose_commas_may_be_text(write):
    path = write("a.csv", "Go on.\nHello, Tom\n")
    with pytest.raises(ValueError, match=r"line 2: .* Pass --format tsv"):
        sources(path, ",")
    assert sources(path, ",", format="tsv") == ["Go on.", "Hello, Tom"]


@pytest.mark.parametrize("text", ["salt\nlo\rst\nmole\n", "lo\rst\nmole\n"])
def test_a_stray_carriage_return_does_not_add_a_line(folder, write, run, text):
    status, _, error = run("predict", folder / "model", write("a.txt", text))
    assert status == 1 and "line 2: lone carriage returns" in error


def test_an_encoding_can_be_named_but_a_byte_order_mark_wins(folder, write, run):
    for data in CLEAN.encode("latin-1"), CLEAN.encode("utf-8-sig"), CLEAN.encode("utf-16"):
        assert rnn.read_pairs(path := write("a.tsv", data), encoding="latin-1") == PAIRS
        assert run("predict", folder / "model", path, "--encoding", "latin-1")[:2] == (0, CLEAN)


def test_the_model_remembers_its_columns(write, run, tmp_path):
    path, model = write("a.csv", table("{1},x,{0}\n", "sons,note,mot\n")), tmp_path / "m"
    columns = ["--source-column", "mot", "--target-column", "sons"]
    assert run("train", path, "--dev", path, "--out", model, "--epochs", 1, *SMALL, *columns)[0] == 0
    reordered, bare = write("b.tsv", table("x\t{}\t{}\n", "n\tMot\tSons\n")), write("c.tsv", table("{1}\tx\t{0}\n"))
    for file in path, reordered, bare:
        assert "the first pair is 'abé' -> 'É B A'" in run("evaluate", model, file)[2]
    assert "'abé' -> 'x'" in run("evaluate", model, bare, "--target-column", 2)[2]
    for words in [path], [reordered], [write("d.csv", table("{}\n", "mot\n"))], [bare, "--source-column", 3]:
        assert [line.split("\t")[0] for line in run("predict", model, *words)[1].splitlines()] == ["abé", "dc", "bad"]
    assert "took the first column; pass --source-column 3" in run("predict", model, bare)[2]


def test_waiting_lines_make_one_batch_without_select(monkeypatch):
    monkeypatch.delattr("select.select")  # it does not work on Windows's pipes
    reading, writing = os.pipe()
    with open(reading) as stdin, open(writing, "wb", buffering=0) as client:
        monkeypatch.setattr("sys.stdin", stdin)
        chunks = source_chunks("-", SourceLayout(has_seen=lambda character: False))
        client.write(b"abc\n" * 1000 + b"unfini")
        assert len(next(chunks)) == 1000
        client.write(b"shed\n")
        assert next(chunks) == [("unfinished", "unfinished")]


@pytest.mark.parametrize(("limit", "value"), [("MAX_UNPACKED_BYTES", 10_000), ("MAX_UNPACKED_LINES", 1000)])
def test_a_compressed_file_may_expand_only_so_far_where_it_is_kept(write, monkeypatch, limit, value):
    monkeypatch.setattr(lines, limit, value)
    packed = write("a.gz", gzip.compress(CLEAN.encode() * 1000))
    with pytest.raises(ValueError, match="expands to more than"):
        rnn.read_pairs(packed)
    assert len(sources(packed)) == len(rnn.read_pairs(write("a.tsv", CLEAN * 1000))) == 3000


@settings(max_examples=200)
@given(st.text("aé\r\n\ufeff", max_size=12), st.sampled_from(["utf-8-sig", "utf-16"]), st.integers(4, 9))
def test_lines_do_not_depend_on_where_blocks_end(tmp_path, text, encoding, size):
    def read(block_bytes):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(lines, "BLOCK_BYTES", block_bytes)
            with lines.open_lines(tmp_path / "a", None, is_streamed=True) as found:
                return list(found)

    (tmp_path / "a").write_bytes(text.encode(encoding))
    assert read(size) == read(1000)


PIECES = ["a", " B", "word", "ipa", "1.0", "\t", ",", ";", '"', "\n", "\r", "#", "(2)", '{"a":', "}", "[", "]", "null"]


@settings(max_examples=500)
@given(
    st.sampled_from(["a.txt", "a.csv", "a.dict", "a.jsonl"]),
    st.lists(st.sampled_from(PIECES), max_size=30).map("".join),
    st.sampled_from([None, None, 2, "word"]),
)
def test_any_text_gives_rows_or_an_error_that_names_the_file(write, name, text, column):
    for read in rnn.read_pairs, sources, partial(sources, seen=',;" '):
        try:
            assert len(read(write(name, text), source_column=column)) <= len(text.splitlines())
        except ValueError as error:
            assert name in str(error)
