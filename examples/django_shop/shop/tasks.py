import actors
from shop.models import Order


@actors.task(retry=actors.Retry(attempts=5))
def send_receipt(order_id: int) -> str:
    order = Order.objects.get(id=order_id)  # It exists: the job was committed with it.
    if not order.receipt_sent:  # A job may run twice, as after a crash.
        print(f"receipt for order {order.id} sent to {order.email}")
        Order.objects.filter(id=order_id).update(receipt_sent=True)
    return f"sent to {order.email}"


@actors.task
def count_unsent_receipts() -> int:
    unsent = Order.objects.filter(receipt_sent=False).count()
    print(f"{unsent} orders have no receipt yet")
    return unsent
