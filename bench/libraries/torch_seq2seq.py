"""The PyTorch model of the main job. Its parameters have the names that ours have."""

import torch
from torch import nn

from bench.main_job import PEAK_RATE, SMOOTHING, by_length
from rnn.data.vocabulary import END, PAD, START


class Model(nn.Module):
    def __init__(self, letters, phonemes):
        super().__init__()
        self.encoder, self.decoder = nn.Module(), nn.Module()
        encoder, decoder = self.encoder, self.decoder
        encoder.embedding, encoder.layer = nn.Embedding(letters, 64), nn.LSTM(64, 128, bidirectional=True)
        decoder.embedding, decoder.layer = nn.Embedding(phonemes, 64), nn.LSTM(64, 256)
        decoder.attention = nn.ModuleDict({"key": nn.Linear(256, 256, bias=False)})
        decoder.combine, decoder.output = nn.Linear(512, 256), nn.Linear(256, phonemes)

    def encode(self, source):
        outputs, state = self.encoder.layer(self.encoder.embedding(source.T))
        values = outputs.transpose(0, 1).contiguous()
        return (self.decoder.attention.key(values), values), tuple(torch.cat(list(part), 1)[None] for part in state)

    def decode(self, tokens, memory, state):
        """Tokens (rows, time), or (rows * beam, 1), -> logits (rows, time or beam, phonemes)."""
        outputs, state = self.decoder.layer(self.decoder.embedding(tokens.T), state)
        keys, values = memory
        queries = outputs.transpose(0, 1).reshape(len(keys), -1, 256)
        context = (queries @ keys.mT).softmax(-1) @ values
        return self.decoder.output(torch.tanh(self.decoder.combine(torch.cat([queries, context], -1)))), state


class Job:
    def __init__(self, letters, phonemes, steps):
        torch.manual_seed(0)
        self.letters, self.phonemes, self.model = letters, phonemes, Model(len(letters), len(phonemes))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        self.schedule = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, PEAK_RATE, total_steps=steps)

    def weights(self):
        return {name: value.numpy() for name, value in self.model.state_dict().items()}

    def train(self, batches):
        for batch in batches:
            source, _, target, lengths = map(torch.from_numpy, batch)
            logits, _ = self.model.decode(nn.functional.pad(target, (1, 0), value=START), *self.model.encode(source))
            wanted = nn.functional.pad(target, (0, 1)).scatter_(1, lengths[:, None], END).flatten()
            self.optimizer.zero_grad()
            nn.functional.cross_entropy(
                logits.flatten(0, 1), wanted, ignore_index=PAD, label_smoothing=SMOOTHING
            ).backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.schedule.step()

    @torch.inference_mode()
    def predict(self, words, beam):
        found = {}
        for batch in by_length(words, len, 1024 // beam):
            memory, state = self.model.encode(torch.tensor([self.letters.encode(word) for word in batch]))
            limit = 3 * len(batch[0]) + 10
            paths = self._greedy(memory, state, limit) if beam == 1 else self._beam(memory, state, limit, beam)
            for word, ids in zip(batch, paths.tolist()):
                found[word] = " ".join(self.phonemes.decode(ids[: [*ids, END].index(END)]))
        return [found[word] for word in words]

    def _greedy(self, memory, state, limit):
        """Like ours, it drops rows that have ended."""
        rows = torch.arange(len(memory[0]))
        paths, tokens = torch.full((len(rows), limit), END), torch.full((len(rows), 1), START)
        for time in range(limit):
            logits, state = self.model.decode(tokens, memory, state)
            paths[rows, time : time + 1] = tokens = logits.argmax(-1)
            running = tokens[:, 0] != END
            if not running.any():
                break
            if not running.all():
                rows, tokens, *memory = (x[running] for x in (rows, tokens, *memory))
                state = tuple(x[:, running] for x in state)
        return paths

    def _beam(self, memory, state, limit, beam):
        count = len(memory[0])
        rows, best, to_beat = torch.arange(count), torch.full((count, limit), END), torch.full((count,), -torch.inf)
        totals, paths = torch.full((count, beam), -torch.inf), torch.full((count, beam, 1), START)
        totals[:, 0], state = 0, tuple(x.repeat_interleave(beam, 1) for x in state)
        for time in range(1, limit + 1):
            logits, state = self.model.decode(paths[..., -1].reshape(-1, 1), memory, state)
            totals, picks = (totals[..., None] + logits.log_softmax(-1)).flatten(1).topk(beam)
            parents, tokens, here = (
                picks // logits.shape[-1],
                picks % logits.shape[-1],
                torch.arange(len(rows))[:, None],
            )
            paths, stops = torch.cat([paths[here, parents], tokens[..., None]], 2), (tokens == END) | (time == limit)
            score, which = totals.masked_fill(~stops, -torch.inf).max(1)
            better = score > to_beat[rows]
            best[rows[better], :time], to_beat[rows[better]] = paths[better, which[better], 1:], score[better]
            totals = totals.masked_fill(stops, -torch.inf)
            running = totals.amax(1) > to_beat[rows]
            if not running.any():
                break
            state = tuple(x[:, (here * beam + parents)[running].flatten()] for x in state)
            if not running.all():
                rows, totals, paths, *memory = (x[running] for x in (rows, totals, paths, *memory))
        return best
