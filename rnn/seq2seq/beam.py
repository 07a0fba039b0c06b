"""Beam search."""

import numpy as np

import minigrad as mg
from rnn.seq2seq.decoding import Decoding, Hypothesis, Rows, best_columns


def beam_search(
    decoding: Decoding, beam_size: int = 5, *, nbest: int = 1, length_penalty: float = 0.0
) -> list[list[Hypothesis]]:
    """For each row, up to `nbest` distinct hypotheses, best first.

    Each step keeps the `beam_size` likeliest continuations; those that end leave the beam. A hypothesis scores
    its log-probability divided by length ** `length_penalty`, where the length counts the end token. A row
    stops when no open hypothesis can still beat its `nbest` finished ones.
    """
    mg.nn.check_sizes(beam_size=beam_size, nbest=nbest)
    if nbest > beam_size or not length_penalty >= 0:
        raise ValueError(f"need nbest <= beam_size and length_penalty >= 0, not {nbest, beam_size, length_penalty}")
    rows = Rows(decoding, beam_size)
    found = [[] if limit else [Hypothesis([], 0.0, True)] for limit in rows.limits]
    to_beat = np.full(len(found), -np.inf)
    totals = np.full((len(found), beam_size), -np.inf)
    totals[rows.limits > 0, 0] = 0
    paths, tokens = np.empty((*totals.shape, 0), np.int64), rows.first_tokens
    with mg.nn.inference():
        while np.isfinite(totals).any():
            scores = rows.log_probabilities(tokens.ravel()).reshape(*totals.shape, -1)
            candidates = (totals[..., None].astype(scores.dtype) + scores).reshape(len(totals), -1)
            best, here = best_columns(candidates, beam_size), np.arange(len(totals))[:, None]
            parents, tokens = np.divmod(best, scores.shape[-1])
            totals = totals[here, parents] + scores[here, parents, tokens]
            paths = np.concatenate([paths[here, parents], tokens[..., None]], axis=2)

            length, ends = paths.shape[2], tokens == decoding.end
            stops = ends | (rows.limits[:, None] <= length)
            final = totals / length**length_penalty
            for i, j in zip(*np.nonzero(stops & (final > to_beat[rows.ids, None]))):
                row, path = rows.ids[i], paths[i, j, : length - ends[i, j]].tolist()
                found[row].append(Hypothesis(path, float(final[i, j]), not ends[i, j]))
                found[row] = sorted(found[row], key=lambda hypothesis: -hypothesis.score)[:nbest]
                to_beat[row] = found[row][-1].score if len(found[row]) == nbest else -np.inf
            totals[stops] = -np.inf
            # Log-probabilities only fall, so the longest length gives the highest score still possible.
            running = totals.max(axis=1) / np.maximum(rows.limits, 1) ** length_penalty > to_beat[rows.ids]
            totals[~running] = -np.inf
            kept = rows.keep(running, here * beam_size + parents)
            totals, paths, tokens = totals[kept], paths[kept], tokens[kept]
    return found
