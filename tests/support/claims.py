"""Claiming straight from the store, with no worker."""

from actors.store.claim.claim import finish_and_claim
from actors.store.claim.request import ClaimRequest


def claim(tx, token, slots, tasks, options=None):
    return finish_and_claim(tx, [], ClaimRequest(token, slots, tasks, **options or {}))
