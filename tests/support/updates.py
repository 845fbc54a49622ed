"""A small job and its rows, for the tests of output.update=true."""

UPDATE = "output.update=true"
JOB = ("prompt.template=Label: {{ text }}", "sampling.max_tokens=3", "prefix_match.window_size=3KiB")
SAMPLED = ("sampling.temperature=1.5", "sampling.n=2", "dataset.key=id")


def rows_of(*numbers):
    return [{"id": number, "text": f"row {number}", "note": "a"} for number in numbers]


def ids(rows):
    return sorted({row["id"] for row in rows})
