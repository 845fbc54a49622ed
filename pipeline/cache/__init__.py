"""The KV cache: which tokens' KV lies where, on the device, on the host or in storage. Start at `manager`."""
