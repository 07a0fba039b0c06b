"""Encoder-decoders: attention, the decoder, the whole model, and the searches that decode with it."""
