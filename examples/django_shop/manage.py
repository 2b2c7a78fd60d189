"""A shop that saves each order and the job for its receipt in one transaction.

    pip install '.[django]'           # in a clone
    cd examples/django_shop
    python manage.py migrate
    python manage.py actors worker
    python manage.py runserver        # in a second terminal, and the rest in a third
    curl -d email=ada@example.com localhost:8000/orders
    curl localhost:8000/receipts/1

Its tests run with `python manage.py test`. To have dead jobs reported to Sentry, install the
`sentry` extra and set SENTRY_DSN.
"""

import os

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "settings")
    execute_from_command_line()
