"""The bidirectional encoder that BERT and its kin share: its `spec`, and the `model` that is built from one."""
