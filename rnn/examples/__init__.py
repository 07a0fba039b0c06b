"""Short programs, each run as `python -m rnn.examples.NAME`."""
