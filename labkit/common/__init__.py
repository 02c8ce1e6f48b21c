"""What every other part needs, once: frames, patches, tensors, words, notices and files. It imports no other part."""
