"""From text to tokens: tokenizers, corpora, conversations and token files."""
