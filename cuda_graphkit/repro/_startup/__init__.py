"""`cuda-graphkit repro record` puts this folder on PYTHONPATH, so it holds nothing else."""
