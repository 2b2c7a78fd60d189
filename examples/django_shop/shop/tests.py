from django.test import TestCase

import actors
from actors.integrations.django import enqueue, find_jobs
from actors.integrations.django.testing import run_enqueued
from shop.models import Order
from shop.schedules import SCHEDULES
from shop.tasks import send_receipt


class OrderTests(TestCase):
    def test_an_order_gets_its_receipt(self):
        reply = self.client.post("/orders", {"email": "ada@example.com"}).json()
        self.assertEqual(self.client.get(reply["receipt"]).json()["state"], "pending")
        run_enqueued()
        self.assertTrue(Order.objects.get(id=reply["order"]).receipt_sent)
        self.assertEqual(
            self.client.get(reply["receipt"]).json()["result"], "sent to ada@example.com"
        )

    def test_a_declined_card_leaves_no_order_and_no_job(self):
        reply = self.client.post("/orders", {"email": "declined@example.com"})
        self.assertEqual(reply.status_code, 400)
        self.assertFalse(Order.objects.exists())
        self.assertEqual(find_jobs(), [])

    def test_a_receipt_for_no_order_fails(self):
        enqueue(send_receipt.bind(404))
        with self.assertLogs("actors", "ERROR"), self.assertRaises(actors.JobFailed) as raised:
            run_enqueued()  # All five attempts, with no wait between them.
        self.assertIsInstance(raised.exception.__cause__, Order.DoesNotExist)

    def test_the_mornings_count(self):
        Order.objects.create(email="ada@example.com")
        enqueue(SCHEDULES[0].call)
        [job] = run_enqueued()
        self.assertEqual(job.result, 1)
