"""Claiming straight from the store, with no worker."""

from actors.store.claim.claim import finish_and_claim
from actors.store.claim.outlook import Outlook
from actors.store.claim.request import ClaimRequest


def claim(tx, token, slots, tasks, outlook=None):
    return finish_and_claim(tx, [], ClaimRequest(token, slots, tasks, outlook or Outlook()))
