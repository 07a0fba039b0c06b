"""The main job: learning CMUdict. Ours with default settings, and then one model in both libraries."""

import importlib
import importlib.util
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict

import rnn
from bench.timing import new_process
from minigrad.backends.cpu import HAS_BFLOAT16
from rnn.text.pairs import references

EPOCHS, BATCH, PEAK_RATE, SMOOTHING, BEAM = 6, 128, 4e-3, 0.05, 5

_jobs = []


def by_length(items, length, size):
    """Batches of items that have one length, which keeps PyTorch on its fused LSTM."""
    groups = defaultdict(list)
    for item in items:
        groups[length(item)].append(item)
    return [group[i : i + size] for group in groups.values() for i in range(0, len(group), size)]


def _epochs(pairs, letters, phonemes):
    """For each epoch, its batches as `rnn.Batches` gives them."""
    rng, examples = random.Random(0), [(letters.encode(word), phonemes.encode(text.split())) for word, text in pairs]
    for _ in range(EPOCHS):
        rng.shuffle(examples)
        examples.sort(key=lambda example: len(example[1]))  # so that targets need little padding
        batches = by_length(examples, lambda example: len(example[0]), BATCH)
        rng.shuffle(batches)
        yield [tuple(array for side in zip(*batch) for array in rnn.pad(side)) for batch in batches]


def _start(module, *arguments):
    _jobs.append(importlib.import_module(f"bench.libraries.{module}").Job(*arguments))


def _timed(method, *arguments):
    start = time.perf_counter()
    result = getattr(_jobs[0], method)(*arguments)
    return time.perf_counter() - start, result


def _errors(predictions, wanted, name):
    options = [[text.split() for text in texts] for texts in wanted.values()]
    rates = rnn.error_rates([text.split() for text in predictions], options)
    return {f"{name} word error (%)": 100 * rates.sequence, f"{name} phoneme error (%)": 100 * rates.token}


def same_model(data):
    """Both libraries train on the same batches, an epoch each in turn. Then both decode with PyTorch's weights."""
    pairs, wanted = rnn.read_pairs(data / "train.tsv"), references(rnn.read_pairs(data / "test.tsv"))
    sides = rnn.Vocabulary(word for word, _ in pairs), rnn.Vocabulary(text.split() for _, text in pairs)
    epochs, modules = list(_epochs(pairs, *sides)), {"PyTorch": "torch_seq2seq", "ours": "our_seq2seq"}
    workers = {label: new_process() for label in modules if label == "ours" or importlib.util.find_spec("torch")}
    for label, worker in workers.items():
        worker.submit(_start, modules[label], *sides, sum(map(len, epochs))).result()

    def in_turn(*call):
        return {label: worker.submit(_timed, *call).result() for label, worker in workers.items()}

    rounds = [in_turn("train", batches) for batches in epochs]
    results = {
        label: {"train (s)": sum(own[label][0] for own in rounds), **_errors(predictions, wanted, "test")}
        for label, (_, predictions) in in_turn("predict", list(wanted), 1).items()
    }
    _, weights = next(iter(in_turn("weights").values()))
    workers["ours"].submit(_timed, "load", weights).result()
    for name, beam in ("greedy", 1), (f"beam {BEAM}", BEAM):
        rounds = [in_turn("predict", list(wanted), beam) for _ in range(5)]
        for label, (_, predictions) in rounds[0].items():
            if statistics.mean(map(str.__eq__, predictions, rounds[0]["ours"][1])) < 0.999:
                raise AssertionError(f"{name}: {label} gives other predictions")
            results[label][f"decode test, {name} (s)"] = statistics.median(own[label][0] for own in rounds)
    return results


def _with_defaults(data, *options):
    with tempfile.TemporaryDirectory() as out:
        command = ["train", data / "train.tsv", "--dev", data / "dev.tsv", "--out", out, *options]
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "rnn", *command], check=True, capture_output=True)
        result, model = {"train (s)": time.perf_counter() - start}, rnn.load(out)
    wanted = references(rnn.read_pairs(data / "test.tsv"))
    return result | _errors(model.predict(list(wanted)), wanted, "test")


def run(data, seeds):
    """The default's time is the whole command, with start-up, validation and saving: a mean over seeds."""
    results = {f"{label}, same model": own for label, own in same_model(data).items()}
    for precision in ("float32", "bfloat16")[: 1 + HAS_BFLOAT16]:
        runs = [_with_defaults(data, "--seed", str(seed), "--precision", precision) for seed in range(seeds)]
        results[f"ours, defaults, {precision}"] = {key: statistics.mean(own[key] for own in runs) for key in runs[0]}
    return results
