"""Internal. From rows of logits to tokens, scores and masks. Knows nothing of ranks.

A row's outputs are a pure function of its logits, its settings and its tokens so far.
"""
