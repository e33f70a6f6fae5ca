"""The tasks of lm-evaluation-harness. `suite.py` and `keys.py` never import the harness."""
