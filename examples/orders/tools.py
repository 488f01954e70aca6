"""A shop in miniature. Its effects are only printed."""

from catherd import AgentTask, tool

IN_STOCK = {"chair"}


@tool(effect="once", key="args.order")
def reserve(order: str, item: str, quantity: int) -> bool:
    """Set items aside, if they are in stock."""
    print(f"{order}: {quantity} of {item} {'reserved' if item in IN_STOCK else 'not in stock'}")
    return item in IN_STOCK


@tool(effect="once")
def book_parcel(order: str) -> str:
    """Book a parcel, and give its number."""
    print(f"{order}: parcel booked")
    return f"P-{order}"


def check_stock(task: AgentTask) -> dict:
    order = task.input
    if order["quantity"] > 10:
        topic = "order.escalated"
    elif task.call(reserve, order=order["order"], item=order["item"], quantity=order["quantity"]):
        topic = "stock.reserved"
    else:
        topic = "stock.short"
    task.emit(topic, order, key=order["order"])
    return {"emitted": topic}


def ship(task: AgentTask) -> dict:
    order = task.input["order"]
    parcel = task.call(book_parcel, order=order)
    task.emit("customer.shipped", {"order": order}, key=order)
    return {"parcel": parcel}


def hand_over(task: AgentTask) -> dict:
    task.escalate(f"Order {task.input['order']} is for {task.input['quantity']} of {task.input['item']}")


def tell(task: AgentTask) -> dict:
    print(f"{task.input['order']}: mail sent for {task.topic}")
    return {}
