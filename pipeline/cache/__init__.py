"""Which keys and values lie where: on the device, on the host or in storage."""
