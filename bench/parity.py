"""Trains two of the examples' models in PyTorch too, on the same data and settings, and compares the results."""

import argparse
import contextlib
import io
import statistics
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy, linear

import minigrad as mg
from rnn.examples import character_model, surnames


def fit(model, batches, epochs, rate, loss, after_epoch=lambda: None):
    """With the defaults of `rnn.fit`."""
    optimizer, steps = torch.optim.AdamW(model.parameters(), fused=True), epochs * len(batches)
    rates = map(mg.optim.linear_decay(rate, steps, steps // 20), range(steps))
    for _ in range(epochs):
        model.train()
        for batch in batches:
            optimizer.param_groups[0]["lr"] = next(rates)
            optimizer.zero_grad()
            loss(*map(torch.tensor, batch)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        model.eval()
        after_epoch()


def surname_accuracy(folder):
    (train, dev, test), letters, languages = surnames.load(folder)
    embedding, layer = nn.Embedding(len(letters), 32), nn.GRU(32, 128, bidirectional=True)
    head, scores = nn.Sequential(nn.Dropout(0.3), nn.Linear(256, len(languages))), []

    def logits(ids, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(embedding(ids), lengths, batch_first=True, enforce_sorted=False)
        return head(torch.cat(list(layer(packed)[1]), 1))

    @torch.no_grad()
    def predictions(batches):
        results = [(logits(torch.tensor(ids), torch.tensor(lengths)), torch.tensor(y)) for ids, lengths, y in batches]
        return [torch.cat(part) for part in zip(*results)]

    def record():
        guesses, wanted = predictions(test)
        scores.append((cross_entropy(*predictions(dev)).item(), (guesses.argmax(1) == wanted).float().mean().item()))

    model = nn.ModuleList([embedding, layer, head])
    fit(model, train, surnames.EPOCHS, surnames.RATE, lambda ids, n, y: cross_entropy(logits(ids, n), y), record)
    return min(scores)[1]


def character_loss(path):
    (train, held_out, characters), width, size = (
        character_model.load(path),
        character_model.EMBEDDING,
        character_model.SIZE,
    )
    embedding, output = nn.Embedding(len(characters), width), nn.Linear(size, len(characters))
    gate, candidate, carried = nn.Linear(width + size, size), nn.Linear(width + size, size), {}

    def loss(ids, wanted):
        h, x, outputs = carried.get(len(ids), torch.zeros(len(ids), size)).detach(), embedding(ids.T), []
        projected = [linear(x, layer.weight[:, :width], layer.bias).unbind() for layer in (gate, candidate)]
        to_gate, to_candidate = (layer.weight[:, width:].T.contiguous() for layer in (gate, candidate))
        for for_gate, for_candidate in zip(*projected):
            f = torch.addmm(for_gate, h, to_gate).sigmoid()
            outputs.append(h := torch.lerp(h, torch.addmm(for_candidate, f * h, to_candidate).tanh(), f))
        carried[len(ids)] = h
        return cross_entropy(output(torch.stack(outputs)).flatten(0, 1), wanted.T.flatten())

    fit(nn.ModuleList([embedding, gate, candidate, output]), train, character_model.EPOCHS, character_model.RATE, loss)
    with torch.no_grad():
        total = sum(loss(torch.tensor(x), torch.tensor(y)).item() * y.size for x, y in held_out)
    return total / sum(y.size for _, y in held_out)


def main():
    examples = {"surnames": (surnames, surname_accuracy), "character_model": (character_model, character_loss)}
    parser = argparse.ArgumentParser(prog="python -m bench.parity", description=__doc__)
    parser.add_argument("example", choices=examples)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    example, twin = examples[options.example]
    runs = {
        "ours": lambda seed: example.main([str(options.data), f"--seed={seed}"]),
        "PyTorch": lambda _: twin(options.data),
    }
    for label, run in runs.items():
        results, seconds = [], []
        for seed in range(options.seeds):
            mg.seed(seed)
            torch.manual_seed(seed)
            start = time.perf_counter()
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                results.append(run(seed))
            seconds.append(time.perf_counter() - start)
        each = ", ".join(f"{result:.3f}" for result in results)
        print(f"{label}: mean {statistics.mean(results):.3f} ({each}), {statistics.median(seconds):.1f} s a run")


if __name__ == "__main__":
    main()
