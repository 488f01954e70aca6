from catherd import tool


@tool(approval="args.amount > 100")
def refund(amount: int) -> str:
    with open("witness.txt", "a") as file:
        file.write(f"paid {amount}\n")
    return "paid"
