"""`psgpu-predict --importance`, which the leading launcher carries out once the workers have predicted."""
