"""The parts that the shared decoder is made of: a layer, RoPE, MLA and MoE."""
