"""Text in, text out: pairs files, tokenizers, and the model that the command line trains and stores."""
