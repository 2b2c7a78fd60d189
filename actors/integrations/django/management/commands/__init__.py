"""`manage.py actors`, and a `manage.py flush` that knows of jobs."""
