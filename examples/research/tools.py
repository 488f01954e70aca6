import re


def figures(text: str) -> set[str]:
    return set(re.findall(r"\d+(?:[.,]\d+)*", text))


def cross_check(task):
    """Compare the researchers' figures. Where they differ, the newer one stands, marked as disputed."""
    found = sorted((each for each in task.input["findings"] if each["fact"]), key=lambda each: each["date"])
    if not found:
        return {"standing": "unknown", "fact": "unknown", "source": None, "date": None}
    agree = figures(found[0]["fact"]) == figures(found[-1]["fact"])
    return {"standing": "one source" if len(found) == 1 else "confirmed" if agree else "disputed", **found[-1]}


def invents_nothing(output, input):
    if input["fact"] == "unknown":
        return output["answer"] == "unknown" or 'there is no fact, so the answer is "unknown"'
    given = figures(output["answer"])
    return bool(given and given <= figures(input["fact"])) or "give a figure that stands in the fact"
