import actors
from shop.tasks import count_unsent_receipts

# At seven in the shop's TIME_ZONE.
SCHEDULES = [actors.Schedule("unsent-receipts", "0 7 * * *", count_unsent_receipts.bind())]
