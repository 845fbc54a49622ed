"""The parts that decoders are made of: attention, RoPE, MLA and MoE."""
