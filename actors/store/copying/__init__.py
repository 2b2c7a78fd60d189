"""Moving all that is stored to another database. `client/copying.py` puts the steps in order."""
