"""The main job: learning CMUdict, through the command line with no options, beside a PyTorch model."""

import importlib.util
import statistics
import subprocess
import sys
import tempfile
import time

import rnn
from bench.timing import new_process
from rnn.text.pairs import references


def _ours(data, seed):
    with tempfile.TemporaryDirectory() as out:
        command = ["train", data / "train.tsv", "--dev", data / "dev.tsv", "--out", out, "--seed", str(seed)]
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "rnn", *command], check=True, capture_output=True)
        seconds, model = time.perf_counter() - start, rnn.load(out)
    return seconds, lambda words: [text.split() for text in model.predict(words)]


def _pytorch(data, seed):
    from bench.libraries.torch_seq2seq import train

    return train(rnn.read_pairs(data / "train.tsv"), seed)


def _measure(library, data, seed):
    seconds, predict = library(data, seed)
    result = {"train (s)": seconds}
    for name in "dev", "test":
        wanted = references(rnn.read_pairs(data / f"{name}.tsv"))
        start = time.perf_counter()
        predictions = predict(list(wanted))
        decoding = time.perf_counter() - start
        rates = rnn.error_rates(predictions, [[text.split() for text in texts] for texts in wanted.values()])
        result |= {f"{name} word error (%)": 100 * rates.sequence, f"{name} phoneme error (%)": 100 * rates.token}
    return result | {"greedy decoding of test (s)": decoding}


def run(data, seeds):
    """Ours with each seed, and PyTorch once, in the middle. Our time is the whole command, with start-up, validation
    and saving. PyTorch's is its training loop alone."""
    jobs = [(f"ours, seed {seed}", _ours, seed) for seed in range(seeds)]
    if importlib.util.find_spec("torch"):
        jobs.insert(1, ("PyTorch", _pytorch, 0))
    results = {}
    for label, library, seed in jobs:
        with new_process() as worker:
            results[label] = worker.submit(_measure, library, data, seed).result()
    ours = [result for label, result in results.items() if label != "PyTorch"]
    return results | {"ours, mean": {key: statistics.mean(result[key] for result in ours) for key in ours[0]}}
