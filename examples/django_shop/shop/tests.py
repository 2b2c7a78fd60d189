import pytest

from actors.integrations.django import find_jobs
from shop.models import Order
from shop.tasks import send_receipt

pytestmark = pytest.mark.django_db


def test_an_order_gets_a_job_for_its_receipt(client):
    reply = client.post("/orders", {"email": "ada@example.com"}).json()
    [job] = find_jobs(task=send_receipt)
    assert job.arguments == {"order_id": reply["order"]}
    assert client.get(reply["receipt"]).json() == {"state": "pending", "result": None}


def test_a_declined_card_leaves_no_order_and_no_job(client):
    assert client.post("/orders", {"email": "declined@example.com"}).status_code == 400
    assert not Order.objects.exists()
    assert find_jobs() == []


def test_a_receipt_is_sent_once(capsys):
    order = Order.objects.create(email="ada@example.com")
    send_receipt(order.id)  # Calling a task runs it here, in the test's transaction.
    send_receipt(order.id)
    assert capsys.readouterr().out.count("sent to ada@example.com") == 1
