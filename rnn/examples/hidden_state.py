"""The whole idea on one page: a hidden state starts at zero, and one cell merges it with each input in turn."""

import numpy as np

import minigrad as mg
import rnn


def main() -> None:
    mg.seed(0)
    np.set_printoptions(precision=4, suppress=True, sign=" ", floatmode="fixed")
    cell = rnn.RNNCell(input_size=2, hidden_size=4)
    x = mg.tensor([[[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]]])  # (batch 1, time 3, features 2)

    print("By hand: h_t = tanh(W x_t + U h_(t-1) + b), with the same W, U and b at every step")
    h = cell.initial_state(batch_size=1)
    print(f"  h0 = {h.numpy()[0]}")
    by_hand = []
    for t in range(3):
        h = mg.tanh(x[:, t] @ cell.weight_ih.T + h @ cell.weight_hh.T + cell.bias_ih + cell.bias_hh)
        by_hand.append(h)
        print(f"  h{t + 1} = {h.numpy()[0]}   after x{t + 1} = {x.numpy()[0, t]}")

    outputs, final = rnn.unroll(cell, x)
    same = np.allclose(outputs, mg.stack(by_hand, axis=1), atol=1e-6) and np.allclose(final, h, atol=1e-6)
    print(f"unroll gives the same states: {same}")

    outputs, final = rnn.unroll(cell, mg.randn((1, 7, 2)))
    print(f"The same cell on 7 inputs: outputs {outputs.shape}, h7 = {final.numpy()[0]}")


if __name__ == "__main__":
    main()
