"""Taking the steps of a pass: by running their code, or by replaying a CUDA graph."""
