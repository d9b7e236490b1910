"""Numbering, planning and the embedding kernels on the device, in torch operators and Triton."""
