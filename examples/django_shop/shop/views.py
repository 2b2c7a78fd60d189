from django.core.exceptions import ValidationError
from django.db import transaction
from django.http import Http404, JsonResponse
from django.urls import path
from django.views.decorators.http import require_POST

import actors
from actors.integrations.django import enqueue, job_info
from shop.models import Order
from shop.tasks import send_receipt


@require_POST
def place_order(request):
    order = Order(email=request.POST.get("email", ""))
    try:
        order.full_clean()
        with transaction.atomic():
            order.save()
            job_id = enqueue(send_receipt.bind(order.id))
            charge(order)  # If this fails, there is no order and no job.
    except ValidationError as error:
        return JsonResponse({"errors": error.messages}, status=400)
    return JsonResponse({"order": order.id, "receipt": f"/receipts/{job_id}"}, status=201)


def charge(order):
    if order.email.startswith("declined@"):
        raise ValidationError("The card was declined.")


def show_receipt(request, job_id):
    try:
        job = job_info(job_id)
    except (actors.JobNotFound, actors.ConfigError):
        raise Http404 from None
    return JsonResponse({"state": job.state, "result": job.result})


urlpatterns = [path("orders", place_order), path("receipts/<int:job_id>", show_receipt)]
