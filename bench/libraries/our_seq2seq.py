"""The PyTorch model of the main job, built from our parts."""

import minigrad as mg
from bench.main_job import PEAK_RATE, SMOOTHING
from rnn.text.model import Architecture, Side, TextModel


class Job:
    def __init__(self, letters, phonemes, steps):
        mg.seed(0)
        architecture = Architecture(embedding_size=64, attention="general", feature_size=256)
        self.model = TextModel(architecture, Side("chars", letters), Side("spaces", phonemes), length_ratio=3)
        self.optimizer = mg.optim.AdamW(self.model.network.parameters())
        self.rates = map(mg.optim.one_cycle(PEAK_RATE, steps), range(steps))
        self.predict, self.weights, self.load = (
            self.model.predict,
            self.model.network.state_dict,
            self.model.network.load_state_dict,
        )

    def train(self, batches):
        for batch in batches:
            self.optimizer.lr = next(self.rates)
            self.optimizer.zero_grad()
            self.model.network.loss(*batch, label_smoothing=SMOOTHING).backward()
            mg.optim.clip_grad_norm(self.optimizer.parameters, 1.0)
            self.optimizer.step()
