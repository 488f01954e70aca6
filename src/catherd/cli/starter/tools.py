from catherd import tool

ORDERS = {
    "A1": {"item": "kettle", "status": "shipped", "arrives": "Friday"},
    "B2": {"item": "toaster", "status": "being packed", "arrives": "next week"},
}


@tool(effect="read")
def find_order(order: str) -> dict[str, str]:
    """Look up an order by its id."""
    if order not in ORDERS:
        raise ValueError(f"there is no order {order}")
    return ORDERS[order]
