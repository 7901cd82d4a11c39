"""The folder that `python -m sparseengine.compat` puts on PYTHONPATH for child processes."""
