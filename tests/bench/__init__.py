"""The benchmark: `python -m tests.bench --help`. `rows.py` lists what it measures."""
