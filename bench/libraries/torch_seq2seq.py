"""The PyTorch model of the main job. Its batches have one source length, which keeps it on the fused LSTM."""

import random
import time
from collections import defaultdict

import torch
from torch import nn

import rnn
from rnn.vocabulary import END, PAD, START

EPOCHS, BATCH, PEAK_RATE = 6, 128, 4e-3


class Model(nn.Module):
    def __init__(self, letters, phonemes):
        super().__init__()
        self.letters, self.phonemes = nn.Embedding(letters, 64), nn.Embedding(phonemes, 64)
        self.encoder, self.decoder = nn.LSTM(64, 128, bidirectional=True), nn.LSTM(64, 256)
        self.key, self.combine = nn.Linear(256, 256, bias=False), nn.Linear(512, 256)
        self.output = nn.Linear(256, phonemes)

    def encode(self, source):
        outputs, state = self.encoder(self.letters(source.T))
        values = outputs.transpose(0, 1).contiguous()
        return (self.key(values), values), tuple(torch.cat(list(part), 1)[None] for part in state)

    def decode(self, tokens, memory, state):
        outputs, state = self.decoder(self.phonemes(tokens.T), state)
        queries, (keys, values) = outputs.transpose(0, 1), memory
        context = (queries @ keys.mT).softmax(-1) @ values
        return self.output(torch.tanh(self.combine(torch.cat([queries, context], -1)))), state


def _by_source_length(items, source, size):
    groups = defaultdict(list)
    for item in items:
        groups[len(source(item))].append(item)
    return [group[i : i + size] for group in groups.values() for i in range(0, len(group), size)]


def train(pairs, seed):
    """The seconds that training took, and a function from words to lists of phonemes."""
    torch.manual_seed(seed)
    rng = random.Random(seed)
    letters, phonemes = rnn.Vocabulary(word for word, _ in pairs), rnn.Vocabulary(text.split() for _, text in pairs)
    examples = [(letters.encode(word), [START, *phonemes.encode(text.split()), END]) for word, text in pairs]
    model = Model(len(letters), len(phonemes))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    steps = EPOCHS * len(_by_source_length(examples, lambda example: example[0], BATCH))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_RATE, total_steps=steps)
    start = time.perf_counter()
    for _ in range(EPOCHS):
        rng.shuffle(examples)
        examples.sort(key=lambda example: len(example[1]))  # so that targets need little padding
        batches = _by_source_length(examples, lambda example: example[0], BATCH)
        rng.shuffle(batches)
        for batch in batches:
            source, target = (torch.from_numpy(rnn.pad(side)[0]) for side in zip(*batch))
            logits, _ = model.decode(target[:, :-1], *model.encode(source))
            wanted = target[:, 1:].flatten()
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits.flatten(0, 1), wanted, ignore_index=PAD, label_smoothing=0.05).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
    seconds = time.perf_counter() - start

    @torch.inference_mode()
    def predict(words):
        found = {}
        for batch in _by_source_length(words, str, 512):
            memory, state = model.encode(torch.tensor([letters.encode(word) for word in batch]))
            steps, ended = [torch.full((len(batch), 1), START)], torch.zeros(len(batch), 1, dtype=torch.bool)
            while not ended.all() and len(steps) < 3 * len(batch[0]) + 10:
                logits, state = model.decode(steps[-1], memory, state)
                steps.append(logits.argmax(-1))
                ended |= steps[-1] == END
            for word, ids in zip(batch, torch.cat(steps[1:], 1).tolist()):
                found[word] = phonemes.decode(ids[: [*ids, END].index(END)])
        return [found[word] for word in words]

    return seconds, predict
