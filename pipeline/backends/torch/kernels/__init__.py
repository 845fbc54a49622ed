"""Triton kernels. Triton may be absent, so only a trial imports these, and what fails its trial is not used."""
