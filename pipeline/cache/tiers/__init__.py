"""KV cache tiers below the device: host memory and storage."""
