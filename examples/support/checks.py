def are_the_largest(output, sources):
    counts = sources["tickets"].count_by("category")
    claimed = [row["count"] for row in output["top"]]
    if any(
        counts.get("" if row["category"] is None else str(row["category"])) != row["count"] for row in output["top"]
    ):
        return "a count differs from the table"
    return claimed == sorted(counts.values(), reverse=True)[:3] or "these are not the largest categories"
