"""The maths of the two papers and their baselines, on plain tensors.

Shapes throughout: N annotated boxes in a batch, R sampled RoIs, H heads, C object classes. A head's logits have
C + 1 entries, with background last. Boxes are x1, y1, x2, y2 in pixels of the network's input.
"""
